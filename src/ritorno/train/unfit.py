"""CTC targets that are too long for their input. Their loss is 0, which would otherwise pass for success."""

from ritorno.frontend.ops.unfit import take_unfit_targets
from ritorno.system.errors import DataError
from ritorno.system.log import log

_ADVICE = "Subsample less, use larger units, or drop those sequences."


def count_unfit(so_far: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """How many targets did not fit, and how many there were: `so_far`, plus those since the last call."""
    unfit, total = take_unfit_targets()
    return so_far[0] + unfit, so_far[1] + total


def report_unfit(title: str, counts: tuple[int, int], *, learns: bool) -> None:
    unfit, total = counts
    if unfit and unfit == total and learns:
        raise DataError(
            f"{title}: all {total} CTC targets are too long for their input, so nothing is learned. {_ADVICE}"
        )
    if unfit:
        log.warning(
            "%s: %d of %d CTC targets are too long for their input, and count as 0. %s", title, unfit, total, _ADVICE
        )
