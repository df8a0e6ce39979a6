import numpy as np


class Loudness:
    """A token for every 320 samples, which is NeuCodec's rate, with no model behind it."""

    def __call__(self, samples):
        frames = samples[: len(samples) // 320 * 320].reshape(-1, 320)
        return np.round(np.sqrt((frames**2).mean(axis=1)) * 100).astype(np.int64)
