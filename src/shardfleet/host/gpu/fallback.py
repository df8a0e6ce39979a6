"""Noticing that a handler which holds a card is running on the CPU. It asks only frameworks that are imported."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from shardfleet.spec.errors import CallError, ExitStatus

_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX")
_CUDA_DRIVER = "libcuda.so.1"


class Fallback(NamedTuple):
    reason: str
    is_hosts_fault: bool = False  # otherwise what is installed would fail on any host


class FallbackError(CallError):
    def __init__(self, fallback: Fallback) -> None:
        fix = "Install the GPU build of that library."
        if fallback.is_hosts_fault:
            fix = "Upgrade this machine's driver, or install a build for the CUDA that `nvidia-smi` shows."
        super().__init__(
            "host" if fallback.is_hosts_fault else "cpu_build",
            f"This machine has a GPU, and the handler would run on the CPU: {fallback.reason}.",
            f"{fix} To use the CPU, set `gpus = 0` in [requires].",
        )
        self.exit_status = ExitStatus.HOST if fallback.is_hosts_fault else ExitStatus.USAGE


def refuse_cpu_fallback(*, has_worked: bool) -> None:
    if fallback := cpu_fallback(has_worked=has_worked):
        raise FallbackError(fallback)


def cpu_fallback(*, has_worked: bool = False) -> Fallback | None:
    """Say why the handler would run on the CPU, or return None if any imported framework can use the card."""
    if _has_cuda_context():
        return None
    found = []
    for name, ask in _FRAMEWORKS.items():
        module = sys.modules.get(name)
        if module is None:
            continue
        try:
            fallback = ask(module)
        except AttributeError:
            continue  # something else by that name
        except Exception as error:
            fallback = Fallback(f"{name} cannot start the GPU ({error})", is_hosts_fault=True)
        if fallback is None:
            return _onnxruntime_beside_idle_torch() if has_worked and name == "torch" else None
        found.append(fallback)
    if not found:
        return None
    return Fallback("; ".join(one.reason for one in found), any(one.is_hosts_fault for one in found))


def _has_cuda_context() -> bool:
    """Ask the CUDA driver itself, which also covers libraries such as CTranslate2 and llama.cpp."""
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    count = ctypes.c_int()
    flags = ctypes.c_uint()
    is_active = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))  # it stays 0 unless the driver has been started
    for device in range(count.value):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return True
    return False


def _child_may_use_cuda() -> bool:
    """Whether a child process has loaded the CUDA driver, as vLLM's engine does."""
    import psutil  # slow to import, and rarely needed here

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any("libcuda.so" in mapped.path for mapped in child.memory_maps()):
                return True
    return False


def _onnxruntime_beside_idle_torch() -> Fallback | None:
    """Judge by onnxruntime if torch could use the card, but has not done so in a whole call."""
    onnxruntime = sys.modules.get("onnxruntime")
    if onnxruntime is None or sys.modules["torch"].cuda.is_initialized():
        return None
    if not _sessions(onnxruntime) or _child_may_use_cuda():
        return None
    return _onnxruntime(onnxruntime)


def _torch(torch: Any) -> Fallback | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda or getattr(torch.version, "hip", None):
        reason = f"torch {torch.__version__} finds no GPU; the driver may be too old for this build"
        return Fallback(reason, is_hosts_fault=True)
    return Fallback(f"torch {torch.__version__} is a CPU-only build")


def _sessions(onnxruntime: Any) -> list[Any]:
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # frozen objects are not listed
    sessions = [each for each in gc.get_objects() if issubclass(type(each), onnxruntime.InferenceSession)]
    if was_frozen:
        gc.freeze()
    return sessions


def _onnxruntime(onnxruntime: Any) -> Fallback | None:
    def any_gpu(providers: Iterable[str]) -> bool:
        return any(provider.startswith(_GPU_PROVIDERS) for provider in providers)

    if not any_gpu(onnxruntime.get_available_providers()):
        return Fallback("onnxruntime has no GPU provider; install onnxruntime-gpu in its place")
    # A provider that fails to start only logs a warning, so the sessions themselves are asked.
    sessions = _sessions(onnxruntime)
    if sessions and not any(any_gpu(session.get_providers()) for session in sessions):
        return Fallback(
            "every onnxruntime session runs on the CPU; check `providers` and the CUDA and cuDNN libraries"
        )
    return None


def _cupy(cupy: Any) -> Fallback | None:
    return None if cupy.cuda.runtime.getDeviceCount() else Fallback("cupy finds no GPU", is_hosts_fault=True)


def _tensorflow(tensorflow: Any) -> Fallback | None:
    return None if tensorflow.config.list_physical_devices("GPU") else Fallback("tensorflow finds no GPU")


def _jax(jax: Any) -> Fallback | None:
    if jax.default_backend() != "cpu":
        return None
    return Fallback("jax runs on the CPU; install its CUDA or ROCm plugin")


# JAX is last, because asking it starts its backend, which can reserve most of the card.
_FRAMEWORKS: dict[str, Callable[[Any], Fallback | None]] = {
    "torch": _torch,
    "onnxruntime": _onnxruntime,
    "cupy": _cupy,
    "tensorflow": _tensorflow,
    "jax": _jax,
}
