"""The frameworks here are stand-ins, with the few calls that say whether they have a GPU."""

import gc
import sys
from types import SimpleNamespace

import pytest

from shardfleet.host.gpu.fallback import cpu_fallback


class Session:
    def __init__(self, *providers):
        self.get_providers = lambda: providers


@pytest.fixture
def imported(monkeypatch):
    for name in ("torch", "onnxruntime", "jax", "cupy", "tensorflow"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return lambda name, **members: monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))


def torch(built_for, *, finds_gpu=False, uses_gpu=False):
    cuda = SimpleNamespace(is_available=lambda: finds_gpu, is_initialized=lambda: uses_gpu)
    return {"cuda": cuda, "version": SimpleNamespace(cuda=built_for), "__version__": "2"}


ONNX_FOR_GPU = {"get_available_providers": lambda: ["CUDAExecutionProvider"], "InferenceSession": Session}


def test_a_cpu_build_is_the_installs_fault_and_an_old_driver_the_hosts(imported):
    assert cpu_fallback() is None
    imported("torch", **torch(None))
    assert cpu_fallback() == ("torch 2 is a CPU-only build", False)
    imported("torch", **torch("13.0"))
    assert cpu_fallback().is_hosts_fault


def test_one_framework_on_the_gpu_is_enough(imported):
    imported("torch", **torch(None))
    imported("onnxruntime", **ONNX_FOR_GPU)
    sessions = [Session("CPUExecutionProvider")]
    assert "every onnxruntime session runs on the CPU" in cpu_fallback().reason
    sessions.append(Session("CUDAExecutionProvider"))
    assert cpu_fallback() is None


def test_a_torch_that_is_only_imported_does_not_excuse_onnxruntime(imported):
    imported("torch", **torch("13.0", finds_gpu=True))
    imported("onnxruntime", **ONNX_FOR_GPU)
    session = Session("CPUExecutionProvider")
    gc.freeze()  # as a row handler's process does
    try:
        assert cpu_fallback(has_worked=False) is None
        assert "onnxruntime" in cpu_fallback(has_worked=True).reason
    finally:
        gc.unfreeze()
    imported("torch", **torch("13.0", finds_gpu=True, uses_gpu=True))
    assert session and cpu_fallback(has_worked=True) is None


@pytest.mark.parametrize(("backend", "is_refused"), [("cpu", True), ("gpu", False)])
def test_jax(imported, backend, is_refused):
    imported("jax", default_backend=lambda: backend)
    assert bool(cpu_fallback()) == is_refused
