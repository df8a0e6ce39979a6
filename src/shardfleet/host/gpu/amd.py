"""AMD cards, through `amd-smi` or else `rocm-smi`."""

import os
import shutil
import subprocess
from functools import lru_cache

from shardfleet.host.gpu.amd_reports import by_index, parse_amd_smi, parse_rocm_smi
from shardfleet.spec.gpu import Gpu

_TIMEOUT = 20
_ROCM_SMI_FLAGS = (
    "--showuse --showmeminfo vram --showtemp --showpower --showmaxpower --showproductname --showuniqueid "
    "--showbus --showdriverversion --json"
)


def read_cards() -> list[Gpu]:
    return _from_amd_smi() or _from_rocm_smi()


def _find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin")


def _output(*command: str) -> str:
    """Return a command's output, whatever its exit status: that is 0 with no driver, and not 0 if one reading fails."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


@lru_cache(maxsize=1)
def _descriptions(program: str, indices: tuple[int, ...]) -> tuple[str, str]:
    """Fetch the cards' static details. They are cached, since each call takes most of a second."""
    return _output(program, "static", "--json"), _output(program, "list", "--json")


def _from_amd_smi() -> list[Gpu]:
    program = _find("amd-smi")
    if program is None:
        return []
    metric = _output(program, "metric", "--json")
    indices = tuple(by_index(metric))
    return parse_amd_smi(metric, *_descriptions(program, indices)) if indices else []


def _from_rocm_smi() -> list[Gpu]:
    program = _find("rocm-smi")
    return parse_rocm_smi(_output(program, *_ROCM_SMI_FLAGS.split())) if program else []
