"""Results that are still on a card. The arrays are stand-ins, which behave as torch's and CuPy's documents say."""

import time

import numpy as np

from shardfleet.rows.results import results_of, seconds_waited_for_cards


class Queued:
    """A tensor whose kernels have not ended."""

    device, ndim = "cuda:0", 1

    def __len__(self):
        return 2

    def detach(self):
        return self

    def cpu(self):
        began = time.monotonic()
        time.sleep(0.01)
        self.waited = time.monotonic() - began
        return np.array([1, 2])

    def __array__(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


class CupyArray:
    __cuda_array_interface__, ndim = None, 1

    def __len__(self):
        return 2

    def get(self):
        return np.array([1.5, 2.5])

    def __array__(self):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


def test_the_wait_for_a_result_is_the_cards_time_and_our_own_conversion_is_not():
    before = seconds_waited_for_cards()
    results_of({"n": np.array([1, 2])}, 2, "batch")
    assert seconds_waited_for_cards() == before
    assert results_of({"n": (queued := Queued())}, 2, "batch").columns["n"].to_pylist() == [1, 2]
    assert seconds_waited_for_cards() - before >= queued.waited


def test_cupy():
    assert results_of({"n": CupyArray()}, 2, "batch").columns["n"].to_pylist() == [1.5, 2.5]
