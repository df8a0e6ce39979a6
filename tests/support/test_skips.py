import subprocess
import sys

import pytest

from tests.support.installing import ROOT
from tests.support.skips import LISTED, is_listed


def test_every_listed_skip_has_its_reason():
    assert LISTED and all(entry["why"] for entry in LISTED)


def test_a_skip_is_listed_only_for_its_environments():
    assert is_listed("tests/rows/test_values.py", "could not import 'pandas'", "oldest")
    assert not is_listed("tests/rows/test_values.py", "could not import 'pandas'", ".venv")


@pytest.mark.parametrize("test", ["def test_it(): pytest.skip('lazy')", "pytest.importorskip('nowhere')"])
def test_an_unlisted_skip_fails(tmp_path, monkeypatch, test):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{test}")
    monkeypatch.setenv("TEST_LISTED_SKIPS", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--rootdir", tmp_path, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode in (1, 2) and "tests/skips.toml" in result.stdout
