"""FLAC clips in WebDataset tars, to be decoded, resampled and turned into Whisper's log-mel frames."""

import io
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

SHAPE = _BANDS, _FRAMES = (80, 3000)
_RECORDED, _RATE, _WINDOW, _HOP = 44_100, 16_000, 400, 160
_HANN = np.hanning(_WINDOW).astype(np.float32)


def _mel_filters() -> NDArray[np.float32]:
    edges = 700 * (np.geomspace(1, 1 + _RATE / 2 / 700, _BANDS + 2) - 1)
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    return np.array([np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(_BANDS)], np.float32)


_FILTERS = _mel_filters()


def prepare(flac: bytes) -> NDArray[np.float32]:
    wave = soxr.resample(*soundfile.read(io.BytesIO(flac), dtype="float32"), _RATE)
    padded = np.pad(wave, (0, (_FRAMES - 1) * _HOP + _WINDOW - len(wave)))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(frames * _HANN)) ** 2
    return np.asarray(np.log10(np.maximum(_FILTERS @ power.T, 1e-10)), np.float32)


def write(stem: Path, ids: list[str], random: np.random.Generator) -> list[int]:
    recording = _recording(random)
    with tarfile.open(stem.with_suffix(".tar"), "w") as tar:
        for name in ids:
            start, length = (random.uniform((0, 4), (48, 12)) * _RECORDED).astype(int)
            soundfile.write(flac := io.BytesIO(), recording[start : start + length], _RECORDED, format="FLAC")
            member = tarfile.TarInfo(f"{name}.flac")
            member.size = len(flac.getvalue())
            tar.addfile(member, io.BytesIO(flac.getvalue()))
    return [1] * len(ids)


def _recording(random: np.random.Generator) -> NDArray[np.float64]:
    """A minute of a wandering voiced tone in syllables, over a faint hiss."""
    at = np.arange(60 * _RECORDED) / _RECORDED
    pitch, loudness = (
        np.interp(at, np.arange(241) / 4, random.uniform(low, high, 241))
        for low, high in ((90, 250), (0, 0.2))
    )
    phase = 2 * np.pi * np.cumsum(pitch) / _RECORDED
    voice = sum(np.sin(n * phase) / n for n in range(1, 6))
    return np.asarray(voice * loudness + random.normal(0, 0.001, len(at)))
