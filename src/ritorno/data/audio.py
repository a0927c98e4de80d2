"""From an audio file's bytes to the frames that a config's `audio` dict asks for."""

import io
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ritorno.data.source import Field
from ritorno.system.errors import ConfigError, DataError, brief, did_you_mean
from ritorno.system.log import warn_once
from ritorno.text.files import FilePath, read_text

Statistic = float | FilePath | np.ndarray | None
"""A number, one for each feature, a text file of those, or "per_seq"."""

_UNSUPPORTED_FEATURES = (
    "mfcc",
    "log_mel_filterbank",
    "log_log_mel_filterbank",
    "db_mel_filterbank",
    "linear_spectrogram",
    "f0",
    "raw_ogg",
)
_WINDOW_LEN, _STEP_LEN = 0.025, 0.01
_MAX_DURATION_WARNINGS = 10


class AudioReader:
    """Takes the options of RETURNN's `audio` dict. They apply in the order of the parameters."""

    def __init__(
        self,
        *,
        num_channels: int | None = None,
        sample_rate: float | None = None,
        preemphasis: float | None = None,
        peak_normalization: bool = True,
        pre_process: Callable[..., np.ndarray] | None = None,
        features: str | Callable[..., np.ndarray] = "mfcc",
        window_len: float = _WINDOW_LEN,
        step_len: float = _STEP_LEN,
        num_feature_filters: int | None = None,
        feature_options: Mapping[str, Any] | None = None,
        norm_mean: Statistic = None,
        norm_std_dev: Statistic = None,
        join_frames: int | None = None,
        post_process: Callable[..., np.ndarray] | None = None,
    ) -> None:
        if features in _UNSUPPORTED_FEATURES:
            raise ConfigError(
                f"The audio features {features!r} are not supported yet. "
                "Set 'features': 'raw', and compute them in the model, as rf.audio does."
            )
        if isinstance(features, str) and features != "raw":
            raise ConfigError(f"There are no audio features {brief(features)}. {did_you_mean(features, ['raw'])}")
        counts = {"num_channels": num_channels, "sample_rate": sample_rate, "join_frames": join_frames}
        for option, value in {**counts, "num_feature_filters": num_feature_filters}.items():
            if value is not None and not value >= 1:
                raise ConfigError(f"audio's option {option!r} must be 1 or more, not {value}.")
        if features == "raw":
            if num_feature_filters not in (None, 1):
                raise ConfigError(f"Raw audio has one feature, not {num_feature_filters}. Remove num_feature_filters.")
            if (window_len, step_len) != (_WINDOW_LEN, _STEP_LEN) or feature_options:
                warn_once("window_len, step_len and feature_options have no effect on raw audio.")
        elif num_channels:
            raise ConfigError("audio's option 'num_channels' needs 'features': 'raw'.")

        self._num_channels, self._sample_rate = num_channels, sample_rate
        self._preemphasis, self._peak_normalization = preemphasis, peak_normalization
        self._pre_process, self._post_process = pre_process, post_process
        self._features = features if callable(features) else None
        self._width = num_feature_filters or (40 if self._features else 1)
        self._feature_options = {"window_len": window_len, "step_len": step_len, "num_feature_filters": self._width}
        self._feature_options.update(feature_options or {})
        self._mean = _load_statistic("norm_mean", norm_mean, self._width)
        self._std_dev = _load_statistic("norm_std_dev", norm_std_dev, self._width)
        self._join_frames = join_frames or 1
        channels = (num_channels,) if num_channels else ()
        self.field = Field("float32", (None, *channels, self._width * self._join_frames))
        self._first_with_rate: dict[int, str] = {}
        self._num_duration_warnings = 0
        self._has_mixed_down = False

    @property
    def bytes_per_second(self) -> float:
        """Of the result, roughly."""
        return 4 * (self._sample_rate or 16_000) * (self._num_channels or 1)

    def read(self, content: bytes, *, origin: str, tag: str, duration: float, seed: int) -> np.ndarray:
        """`origin` names the file in messages. `duration` is what the corpus states, in seconds."""
        samples, rate = self._decode(content, origin, duration)
        if self._preemphasis:
            samples[1:] -= self._preemphasis * samples[:-1]
        if self._peak_normalization and (peak := np.abs(samples).max(initial=0)):
            samples /= peak
        random = np.random.RandomState(seed) if self._pre_process or self._features else None
        if self._pre_process:
            changed = self._pre_process(audio=samples, sample_rate=rate, random_state=random)
            samples = _checked("pre_process", changed, samples.shape[1:], tag)
        if self._features:
            made = self._features(audio=samples, sample_rate=rate, random_state=random, **self._feature_options)
            frames = _checked("features", made, (self._width,), tag)
        else:
            frames = samples[..., None].astype(np.float32)
        frames = self._join(self._normalize(frames))
        if self._post_process:
            frames = _checked("post_process", self._post_process(frames, seq_name=tag), frames.shape[1:], tag)
        return frames.astype(np.float32, copy=False)

    def _decode(self, content: bytes, origin: str, duration: float) -> tuple[np.ndarray, int]:
        """The samples, as [time] or with `num_channels` as [time, channel], and their rate."""
        import soundfile

        try:
            samples, rate = soundfile.read(io.BytesIO(content), always_2d=True)
        except (soundfile.SoundFileError, ValueError, MemoryError) as error:
            cause = str(getattr(error, "error_string", error)).rstrip(".")
            raise DataError(f"Cannot decode {origin}: {cause}. Replace it, or leave it out by segment_file.") from error
        seconds, channels = len(samples) / rate, samples.shape[1]
        if seconds < 0.98 * duration - 0.1 and self._num_duration_warnings < _MAX_DURATION_WARNINGS:
            self._num_duration_warnings += 1
            warn_once(
                f"{origin} holds {seconds:.2f} s of audio, but the corpus states {duration:.2f} s. Is it damaged?"
            )

        if self._num_channels is None:
            if channels > 1 and not self._has_mixed_down:
                self._has_mixed_down = True
                warn_once(f"{origin} has {channels} channels. Such files are mixed down, unless num_channels is set.")
            samples = samples.mean(axis=1) if channels > 1 else samples[:, 0]
        elif channels != self._num_channels:
            raise DataError(f"{origin} has {channels} channels, but num_channels is {self._num_channels}.")

        self._first_with_rate.setdefault(rate, origin)
        if self._sample_rate is None and len(self._first_with_rate) > 1:
            files = " and ".join(f"{name} has {hertz} Hz" for hertz, name in list(self._first_with_rate.items())[:2])
            warn_once(f"The sample rates differ: {files}. Set audio's option 'sample_rate' to resample them.")
        if self._sample_rate in (None, rate):
            return samples, rate
        import soxr

        warn_once(f"{self._first_with_rate[rate]} has {rate} Hz. Such files are resampled to {self._sample_rate} Hz.")
        return soxr.resample(samples, rate, self._sample_rate), int(self._sample_rate or rate)

    def _normalize(self, frames: np.ndarray) -> np.ndarray:
        if self._mean is not None and len(frames):
            frames = frames - (frames.mean(axis=0) if isinstance(self._mean, str) else self._mean)
        if self._std_dev is not None and len(frames):
            frames = frames / (frames.std(axis=0).clip(min=0.01) if isinstance(self._std_dev, str) else self._std_dev)
        return frames

    def _join(self, frames: np.ndarray) -> np.ndarray:
        """Make one frame of every `join_frames`. Copies of the last fill the last group."""
        count = self._join_frames
        if count == 1:
            return frames
        filled = np.concatenate([frames, frames[-1:].repeat(-len(frames) % count, axis=0)])
        return filled.reshape(len(filled) // count, *frames.shape[1:-1], frames.shape[-1] * count)


def _checked(option: str, result: object, frame_shape: tuple[int, ...], tag: str) -> np.ndarray:
    if isinstance(result, np.ndarray) and result.ndim and result.shape[1:] == frame_shape:
        return result
    found = f"shape {result.shape}" if isinstance(result, np.ndarray) else brief(result)
    wanted = ", ".join(["time", *map(str, frame_shape)])
    raise ConfigError(f"audio's {option!r} must return an array [{wanted}], but gave {found} for {brief(tag)}.")


def _load_statistic(option: str, value: Statistic, width: int) -> np.ndarray | str | None:
    if value is None or (isinstance(value, str) and value == "per_seq"):
        return value
    if not isinstance(value, str | os.PathLike):
        numbers, origin = np.asarray(value, np.float32), option
    else:
        origin = f"{option} ({os.fspath(value)})"
        try:
            numbers = np.loadtxt(read_text(value).splitlines(), ndmin=1).astype(np.float32)
        except ValueError as error:
            raise DataError(f"{origin} must hold one number a line: {error}") from error
    if numbers.shape not in ((), (width,)):
        raise ConfigError(f"{origin} must have one number for each of the {width} features, not {numbers.shape}.")
    return numbers
