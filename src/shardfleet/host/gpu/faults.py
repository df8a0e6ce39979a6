"""What a GPU framework's error means. The handler process imports this, so it imports no framework.

"oom": the card is full. "sticky": the process can no longer use the card. "host": no shard would work here.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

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
        r"|nvml_success == r internal assert failed.{0,200}cudacachingallocator"  # torch on a MIG slice
    ),
}
_OOM_CLASS = re.compile(r"(torch|cupy)\b.*\.OutOfMemoryError")
_MOST_TEXT = 64 * 1024


def gpu_fault(error: BaseException) -> Fault | None:
    """The gravest fault in `error` or in what led to it."""
    return _gravest(_fault_of(link) for link in chain_of(error))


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


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and every exception that led to it."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        link = waiting.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting.append(link.__cause__ if link.__suppress_context__ else link.__context__)
            if type(link).__name__.endswith("ExceptionGroup"):
                waiting.extend(link.exceptions)  # type: ignore[attr-defined]


def _fault_of(error: BaseException) -> Fault | None:
    if any(_OOM_CLASS.fullmatch(f"{kind.__module__}.{kind.__name__}") for kind in type(error).__mro__):
        return "oom"
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        return None
    return _gravest(map(gpu_fault_in_text, (text[:_MOST_TEXT], text)))
