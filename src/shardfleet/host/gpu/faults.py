"""What a GPU framework's error means. The handler process imports this, so it imports no framework.

"oom": the card is full. "sticky": the process can no longer use the card. "host": no shard would work here.
"""

import gc
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

Fault = Literal["oom", "sticky", "host"]

# Phrases such as "out of memory" count only on a line that also names a GPU library.
_GPU_WORD = r"cuda|cublas|cudnn|cufft|cusolver|cusparse|nccl|nvidia|\bhip(?:\b|error|blas)|rocm|\bhsa_|\bgpu"
_PHRASES: dict[Fault, str] = {
    "host": (
        r"uncorrectable.?(ecc|nvlink)|(ecc|nvlink).?uncorrectable|driver version is insufficient"
        r"|insufficient.?driver|system.?driver.?mismatch|unsupported display driver|forward compatibility was"
        r"|compat.?not.?supported|busy or unavailable|devices?.?unavailable|no (cuda|rocm)-capable device"
        r"|error.?no.?device|no kernel image|no.?(kernel.?image.?for.?device|binary.?for.?gpu)"
        r"|no (cuda|hip) gpus are available|found no nvidia driver|driver on your system is too old"
        r"|fallen off the bus|gpu is lost|system not yet initialized"
        r"|compiled with an unsupported toolchain|unsupported.?ptx.?version|stub.?library"
        r"|not supported in the installed cuda driver|call.?requires.?newer.?driver"
        r"|cuda driver initialization failed|cuda.?error:? ?initialization.?error|cuda unknown error"
        r"|cuda (failure|error):? (3|3[4-6]|46|100|209|214|22[02]|803|804)\b"
    ),
    "sticky": (
        # Not just "device-side assert": torch ends every CUDA error with a tip on "device-side assertions".
        r"device-side assert triggered|cuda_?error_?assert"
        r"|illegal.?(memory access|address|instruction)|misaligned.?address"
        r"|launch.?(failure|failed|timeout|timed out)|hardware.?stack.?error|invalid.?(address.?space|pc\b)"
        r"|invalid program counter|error.?contained|tensor.?memory.?leak|mps.?client.?terminated"
        r"|error.?external.?device|memory access fault by gpu"
        r"|cuda (failure|error):? (226|700|702|710|71[4-9]|721|810|911)\b"
    ),
    "oom": r"out.?of.?memory|alloc_failed|device_allocation_failed|error.?memory.?allocation|cudamalloc failed",
}
_BY_ITSELF: dict[Fault, str] = {
    "host": r"the provided ptx was compiled with an unsupported toolchain",
    "sticky": r"\benginedeaderror\b|enginecore encountered an issue",  # vLLM
    "oom": (
        r"failed to allocate memory for requested buffer"  # ONNX Runtime
        r"|resource.exhausted.{0,200}(out of memory|failed to allocate|oom when)"  # JAX, TensorFlow
        r"|free memory on device .{0,200}is less than|no available memory for the cache blocks"  # vLLM
        r"|error in memory profiling"
        r"|out of memory allocating [\d,]+ bytes \(allocated so far"  # CuPy
    ),
}
_OOM_CLASS = re.compile(r"(torch|cupy)\b.*\.OutOfMemoryError")
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX")
_MOST_TEXT = 64 * 1024


def gpu_fault(error: BaseException) -> Fault | None:
    """The gravest fault in `error` or in what led to it."""
    return _gravest(_fault_of(link) for link in _chain(error))


def gpu_fault_in_text(text: str) -> Fault | None:
    """The gravest fault in the end of a log."""
    return _gravest(_fault_in_line(line) for line in text[-_MOST_TEXT:].lower().splitlines())


def _gravest(faults: Iterable[Fault | None]) -> Fault | None:
    found = set(faults)
    return next((fault for fault in _PHRASES if fault in found), None)


def _fault_in_line(line: str) -> Fault | None:
    if re.search(_GPU_WORD, line):
        for fault, phrases in _PHRASES.items():
            if re.search(phrases, line):
                return fault
    return next((fault for fault, phrases in _BY_ITSELF.items() if re.search(phrases, line)), None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        link = waiting.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting.append(link.__cause__ if link.__suppress_context__ else link.__context__)
            waiting.extend(link.exceptions if type(link).__name__.endswith("ExceptionGroup") else ())  # type: ignore[attr-defined]


def _fault_of(error: BaseException) -> Fault | None:
    if any(_OOM_CLASS.fullmatch(f"{kind.__module__}.{kind.__name__}") for kind in type(error).__mro__):
        return "oom"
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        return None
    return _gravest(map(gpu_fault_in_text, (text[:_MOST_TEXT], text)))


def cpu_fallback() -> str | None:
    """Why a loaded handler cannot be using its GPU. None unless every framework that it imported says so."""
    reasons = []
    for name, reason_of in _FRAMEWORKS.items():
        if (module := sys.modules.get(name)) is None:
            continue
        try:
            reason = reason_of(module)
        except AttributeError:
            continue  # something else by that name
        except Exception as error:
            reason = f"{name} cannot start the GPU ({error})"
        if reason is None:
            return None
        reasons.append(reason)
    return "; ".join(reasons) or None


def _torch(torch: Any) -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda or getattr(torch.version, "hip", None):
        return f"torch {torch.__version__} finds no GPU; the driver may be too old for this build"
    return f"torch {torch.__version__} is a CPU-only build"


def _onnxruntime(onnxruntime: Any) -> str | None:
    def any_gpu(providers: Iterable[str]) -> bool:
        return any(provider.startswith(_GPU_PROVIDERS) for provider in providers)

    if not any_gpu(onnxruntime.get_available_providers()):
        return "onnxruntime has no GPU provider; install onnxruntime-gpu in its place"
    # A provider that fails to start only logs a warning, so the sessions themselves are asked.
    sessions = [each for each in gc.get_objects() if issubclass(type(each), onnxruntime.InferenceSession)]
    if sessions and not any(any_gpu(session.get_providers()) for session in sessions):
        return "every onnxruntime session runs on the CPU; check `providers` and the CUDA and cuDNN libraries"
    return None


def _cupy(cupy: Any) -> str | None:
    return None if cupy.cuda.runtime.getDeviceCount() else "cupy finds no GPU"


def _tensorflow(tensorflow: Any) -> str | None:
    return None if tensorflow.config.list_physical_devices("GPU") else "tensorflow finds no GPU"


def _jax(jax: Any) -> str | None:
    return "jax runs on the CPU; install its CUDA or ROCm plugin" if jax.default_backend() == "cpu" else None


# JAX is last, because asking it starts its backend, which can reserve most of the card.
_FRAMEWORKS: dict[str, Callable[[Any], str | None]] = {
    "torch": _torch,
    "onnxruntime": _onnxruntime,
    "cupy": _cupy,
    "tensorflow": _tensorflow,
    "jax": _jax,
}
