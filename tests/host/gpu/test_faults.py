"""The errors here are synthetic: classes and texts written from the frameworks' documentation."""

import subprocess
import sys

import pytest
from exceptiongroup import ExceptionGroup

from shardfleet.consumer.machine.load_faults import LoadTrouble, ends_as, load_trouble
from shardfleet.handler.wire import LoadFailed
from shardfleet.host.gpu.faults import gpu_fault, gpu_fault_in_text

TORCH_TIPS = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call."
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "oom"),
        ("CUDA error: out of memory" + TORCH_TIPS, "oom"),
        ("HIP out of memory.", "oom"),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830', "oom"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
        ("[ONNXRuntimeError] : 6 : Failed to allocate memory for requested buffer of size 8", "oom"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.", "oom"),
        ("Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).", "oom"),
        ("CUDA error: device-side assert triggered" + TORCH_TIPS, "sticky"),
        ("CUDA failure 700: an illegal memory access was encountered", "sticky"),
        ("INTERNAL: CUDA_ERROR_LAUNCH_FAILED", "sticky"),
        ("cudaErrorMisalignedAddress: misaligned address", "sticky"),
        ("CUDA out of memory\nCUDA error: an illegal instruction was encountered", "sticky"),
        ("CUDA error: uncorrectable ECC error encountered" + TORCH_TIPS, "host"),
        ("CUDA error: no kernel image is available for execution on the device" + TORCH_TIPS, "host"),
        ("CUDA failure 100: no CUDA-capable device is detected", "host"),
        ("Found no NVIDIA driver on your system.", "host"),
        ("EngineCore encountered an issue. See stack trace (above) for the root cause.", "sticky"),
        ("Free memory on device (2/80 GiB) on startup is less than desired GPU memory utilization", "oom"),
        ("Free memory on device cuda:0 (2/80 GiB) on startup is less than the engine's budget", "oom"),
        ("No available memory for the cache blocks.", "oom"),
        ("Error in memory profiling.", "oom"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", None),
        ("the provided PTX was compiled with an unsupported toolchain.", "host"),
        ("API call is not supported in the installed CUDA driver", "host"),
        ("CUDA driver is a stub library", "host"),
        ("CUDA driver initialization failed, you might not have a CUDA gpu.", "host"),
        ("CUDA error: initialization error" + TORCH_TIPS, "host"),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", "host"),
        ("tokenizer initialization error on gpu-node-3", None),
        ("CUDA error: invalid argument" + TORCH_TIPS, None),
        ("DefaultCPUAllocator: can't allocate memory", None),
        ("RESOURCE_EXHAUSTED: quota exceeded", None),
        ("sqlite: out of memory while shipping", None),
        ("using cuda\nIllegal instruction (core dumped)", None),
    ],
)
def test_texts(text, fault):
    assert gpu_fault(RuntimeError(text)) == gpu_fault_in_text(f"step 1\n{text}\n") == fault


def test_causes_contexts_and_groups_are_followed():
    oom = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})()
    caused, during = ValueError(), ValueError()
    caused.__cause__, during.__context__, oom.__context__ = oom, caused, during
    assert [gpu_fault(error) for error in (oom, caused, during, ExceptionGroup("", [caused]))] == ["oom"] * 4
    during.__suppress_context__ = True
    assert gpu_fault(during) is gpu_fault(MemoryError()) is None


def test_vllms_dead_engine_is_known_by_its_class():
    dead, recoverable = (
        type(name, (Exception,), {})() for name in ("EngineDeadError", "EngineGenerateError")
    )
    assert (gpu_fault(dead), gpu_fault(recoverable)) == ("sticky", None)


@pytest.mark.parametrize(
    ("logged", "trouble"),
    [
        ("ValueError: No available memory for the cache blocks.", LoadTrouble.MEMORY),
        (
            "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            LoadTrouble.HOST,
        ),
        ("ValueError: no such architecture", LoadTrouble.RECIPE),
    ],
)
def test_vllms_reason_for_not_loading_is_read_from_the_log(logged, trouble):
    raised = "Traceback:\nRuntimeError: Engine core initialization failed. See root cause above."
    failure = LoadFailed(cause=raised, fix="", refused=False, log=f"(EngineCore pid=7) ERROR {logged}\n")
    assert load_trouble(failure, killed=False, card_shared=False) is trouble
    assert logged in ends_as(trouble, failure).cause


def test_importing_it_loads_nothing_heavy():
    code = "import sys, shardfleet.host.gpu.faults; print({'pydantic', 'pynvml', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
