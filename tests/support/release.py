"""The last release's source, to be run in this virtual environment beside today's."""

import io
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASE = "ab3ee51"
_ROOT = Path(__file__).resolve().parents[2]


class NoReleaseError(Exception):
    pass


def unpack_release(folder: Path) -> dict[str, str]:
    """Returns the variables under which `python -P -m shardfleet`, and all that it starts, is the release."""
    try:
        archive = subprocess.run(
            ["git", "archive", "--format=zip", RELEASE, "src"], cwd=_ROOT, capture_output=True, check=True
        ).stdout
    except FileNotFoundError:
        raise NoReleaseError("The release is unpacked with git, which is not on PATH. Install it.") from None
    except subprocess.CalledProcessError as error:
        raise NoReleaseError(
            f"git cannot read the release, commit {RELEASE} ({error.stderr.decode(errors='replace').strip()}). "
            "Use a clone with the whole history: `git fetch --unshallow`."
        ) from None
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return {"PYTHONPATH": str(folder / "src")}


def release_or_skip(folder: Path) -> dict[str, str]:
    try:
        return unpack_release(folder)
    except NoReleaseError as error:
        pytest.skip(str(error))
