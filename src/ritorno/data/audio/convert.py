"""Samples get the channels and the rate that the config declares."""

import numpy as np

from ritorno.system.errors import DataError
from ritorno.system.log import warn_once


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    import soxr

    return soxr.resample(samples, rate, new_rate)


class Converter:
    """Each kind of conversion is reported once, with the first file that needed it."""

    def __init__(self, num_channels: int | None, sample_rate: float | None) -> None:
        self._num_channels, self._sample_rate = num_channels, sample_rate
        self._first_with_rate: dict[int, str] = {}
        self._first_mixed_down: str | None = None

    def __call__(self, samples: np.ndarray, rate: int, origin: str) -> tuple[np.ndarray, int]:
        """From [time, channel] to the same, or without `num_channels` to [time]. Also returns the new rate."""
        samples = self._with_channels(samples, origin)
        self._first_with_rate.setdefault(rate, origin)
        if self._sample_rate is None:
            if len(self._first_with_rate) > 1:
                files = " and ".join(f"{name} has {hertz} Hz" for hertz, name in [*self._first_with_rate.items()][:2])
                warn_once(f"The sample rates differ: {files}. Set audio's option 'sample_rate' to resample them.")
        elif rate != self._sample_rate:
            first = self._first_with_rate[rate]
            warn_once(f"{first} has {rate} Hz. Such files are resampled to {self._sample_rate} Hz.")
            return resample(samples, rate, self._sample_rate), int(self._sample_rate)
        return samples, rate

    def _with_channels(self, samples: np.ndarray, origin: str) -> np.ndarray:
        found, wanted = samples.shape[1], self._num_channels or 1
        if found != wanted:
            if wanted > 1:
                raise DataError(f"{origin} has {found} channels, but num_channels is {wanted}.")
            if self._first_mixed_down is None:
                self._first_mixed_down = origin
                warn_once(f"{origin} has {found} channels. Such files are mixed down, unless num_channels says so too.")
            samples = samples.mean(axis=1, keepdims=True)
        return samples if self._num_channels else samples[:, 0]
