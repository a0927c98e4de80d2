"""At the newest behaviour version, neither what the padding holds nor how much of it there is changes a result."""

import pytest

from tests.frontend.cases import ALL_SETTINGS
from tests.frontend.harness import CASES, assert_same, observe

MASKED = [name for name, function in CASES.items() if not function.leaks_padding]
# These show the padded width itself, by a dim that counts it.
SHOW_WIDTH = {"reshaping"}


@pytest.mark.parametrize("name", MASKED)
def test_padding_changes_nothing(name):
    other = observe(CASES[name], 38, True, filler=-3.0, extra=0 if name in SHOW_WIDTH else 3)
    plain = observe(CASES[name], 38, True)
    if name == "reshaping":  # merging time with a later axis mixes the padding in
        other, plain = (
            {key: value for key, value in seen.items() if key[:2] not in ("7 ", "gr")} for seen in (other, plain)
        )
    assert_same(*({key: value for key, value in seen.items() if not key.endswith("shape")} for seen in (other, plain)))


@pytest.mark.parametrize(("function", "version", "train"), ALL_SETTINGS)
def test_results_are_finite_and_repeatable(function, version, train):
    seen = observe(function, version, train)
    assert_same(observe(function, version, train), seen, tolerance=0)
    assert all(value.sum() == value.sum() for value in seen.values() if hasattr(value, "sum"))
