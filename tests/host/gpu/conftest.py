import importlib.util
import sys

import pytest

from tests.support.cards import FAKE_NVML, Cards


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Four synthetic cards, seen by this very process."""
    spec = importlib.util.spec_from_file_location("pynvml", FAKE_NVML / "pynvml.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cards = Cards(tmp_path)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    monkeypatch.setenv("FAKE_NVML_CARDS", str(cards.path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    yield cards
    cards.hang(False)
