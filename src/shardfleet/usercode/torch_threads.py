"""torch keeps its modes, and a pool of helpers, for each thread. These give our threads the right ones.

Nothing here imports torch.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Mode = Callable[[], AbstractContextManager[Any]]

_limiting = threading.Lock()
_this_thread = threading.local()


def _imported_torch() -> Any:
    """The torch module, once its import has ended. Another thread may be in the middle of that."""
    torch = sys.modules.get("torch")
    is_importing = getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return torch if hasattr(torch, "set_num_threads") and not is_importing else None


def _on_a_new_thread(action: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def keep_threads() -> None:
    """Fix this thread's count now. Otherwise torch takes it later from whichever thread set one last."""
    if torch := _imported_torch():
        torch.get_num_threads()


def limit_threads(count: int) -> None:
    """Let torch use only so many threads for this thread's work. Call it again if torch may since be imported."""
    if getattr(_this_thread, "limit", None) == count:
        return
    torch = _imported_torch()
    if torch is None:
        return
    with _limiting:
        usual = _on_a_new_thread(torch.get_num_threads)
        keep_threads()
        torch.set_num_threads(count)
        _on_a_new_thread(partial(torch.set_num_threads, usual))  # the line above also set it for new threads
    _this_thread.limit = count


def _autocasts(torch: Any) -> Iterator[Mode]:
    if hasattr(torch, "get_autocast_dtype"):
        dtypes = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in ("cuda", "cpu")
        }
    else:  # before torch 2.4
        dtypes = {
            "cuda": torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None,
            "cpu": torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None,
        }
    for device, dtype in dtypes.items():
        if dtype is not None:
            yield partial(torch.autocast, device, dtype, cache_enabled=torch.is_autocast_cache_enabled())


def _modes(torch: Any) -> Iterator[Mode]:
    yield partial(torch.inference_mode, torch.is_inference_mode_enabled())
    yield partial(torch.set_grad_enabled, torch.is_grad_enabled())
    yield from _autocasts(torch)
    device = torch.empty(0).device  # as `set_default_device` has it
    if device.type != "cpu":
        yield partial(torch.device, device)
    if torch.cuda.is_initialized():
        yield partial(torch.cuda.device, torch.cuda.current_device())
        yield partial(torch.cuda.stream, torch.cuda.current_stream())


class TorchModes:
    """The torch modes of the thread that makes this, for `sharers` other threads, which divide its helpers."""

    def __init__(self, sharers: int) -> None:
        torch = _imported_torch()
        self._modes = list(_modes(torch)) if torch else []
        self._threads: int | None = max(torch.get_num_threads() // sharers, 1) if torch else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._threads:
            limit_threads(self._threads)
        with ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            yield
