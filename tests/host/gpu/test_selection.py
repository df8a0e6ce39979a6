import pytest

from shardfleet.host.gpu.selection import pinning, usable_gpus
from shardfleet.spec.errors import UsageError
from shardfleet.spec.gpu import Gpu

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
NVIDIA = [
    Gpu(uuid=f"GPU-{uuid}", index=n, vendor="nvidia") for n, uuid in enumerate(["a1", "a2", "b3", "c4"])
]
AMD = [gpu.model_copy(update={"vendor": "amd"}) for gpu in NVIDIA]
MIG = [Gpu(uuid=f"MIG-{uuid}", index=0, vendor="nvidia") for uuid in "xy"]


@pytest.mark.parametrize(
    ("gpus", "environ", "wanted", "indices"),
    [
        (NVIDIA, {}, None, [0, 1, 2, 3]),
        (NVIDIA, {CUDA: ""}, None, []),
        (NVIDIA, {CUDA: "3, 1"}, None, [3, 1]),
        (NVIDIA, {CUDA: "0,2,-1,1"}, None, [0, 2]),
        (NVIDIA, {CUDA: "1,9,2"}, None, [1]),
        (NVIDIA, {CUDA: "GPU-b,GPU-a,GPU-c"}, None, [2]),
        (NVIDIA, {ROCR: "0"}, "0-1,GPU-c,1", [0, 1, 3]),
        (NVIDIA, {CUDA: "2,3"}, "3", [3]),
        (AMD, {ROCR: "2,3", HIP: "1", CUDA: "0"}, None, [3]),
        (AMD, {ROCR: "GPU-c4,1", CUDA: "1"}, None, [1]),
        (AMD, {ROCR: "1", HIP: "1"}, None, []),
        ([], {CUDA: "MIG-x"}, None, []),
    ],
)
def test_usable_cards(gpus, environ, wanted, indices):
    assert [gpu.index for gpu in usable_gpus(gpus, environ, wanted)] == indices


def test_a_lost_card_keeps_its_index_but_is_not_used():
    gpus = [NVIDIA[0].model_copy(update={"up": False}), *NVIDIA[1:]]
    assert usable_gpus(gpus, {CUDA: "0,1"}, None) == usable_gpus(gpus, {}, "0,1") == [NVIDIA[1]]
    with pytest.raises(UsageError, match="no working GPU"):
        usable_gpus(gpus, {}, "0")


@pytest.mark.parametrize(
    ("gpus", "environ", "wanted", "message"),
    [
        (NVIDIA, {}, "2-4", "`4` is not one"),
        (NVIDIA, {}, "3-1", "`3-1` is not one"),
        (NVIDIA, {}, "GPU-a", "`GPU-a` is not one"),
        (NVIDIA, {CUDA: "2,3"}, "0", "hidden by CUDA_VISIBLE_DEVICES=2,3"),
        ([], {}, "0", "No GPU was found"),
        (MIG, {CUDA: "MIG-GPU-a1/1/0"}, None, "nvidia-smi -L"),
    ],
)
def test_unknown_cards_are_refused(gpus, environ, wanted, message):
    with pytest.raises(UsageError, match=message):
        usable_gpus(gpus, environ, wanted)


def test_pinning_sets_one_variable_and_clears_the_others():
    inherited = {CUDA: "GPU-b3,GPU-c4", HIP: "0"}
    assert pinning(NVIDIA[2:], inherited) == {CUDA: "2,3", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", HIP: None}
    assert pinning(AMD[2:3], inherited) == {ROCR: "2", CUDA: None, HIP: None}
    assert pinning([], inherited) == {CUDA: "", ROCR: "", HIP: None}


def test_an_inherited_mig_slice_stays_that_slice():
    environ = {CUDA: "MIG-y"}
    assert pinning(usable_gpus([*MIG, *NVIDIA[1:]], environ, None), environ)[CUDA] == "MIG-y"
