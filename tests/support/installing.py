"""shardfleet as others get it: installed into an environment of its own."""

import site
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def empty_environment(venv):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # Dependencies are borrowed from this environment, whose link to the checkout is not followed.
    Path(sysconfig.get_path("purelib", vars={"base": venv}), "borrowed.pth").write_text(
        site.getsitepackages()[0]
    )
    return venv


def installed(venv, source=ROOT):
    """Gives its `shardfleet` command. pip builds a wheel from `source`, unless that is one."""
    empty_environment(venv)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--quiet",
        "--ignore-installed",
    ]
    subprocess.run([*pip, "--no-deps", "--no-index", "--no-build-isolation", source], check=True)
    return venv / "bin/shardfleet"
