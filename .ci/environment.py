"""Make a second environment for the tests: `oldest` or `newest`, in the folder that is named.

oldest: the first Python that shardfleet supports, with each dependency at its declared floor.
newest: the latest Python, with nothing pinned, and torch for the examples that need it.
"""

import re
import subprocess
import sys
from pathlib import Path

import tomli

from shardfleet.servers.local.installer import ensure_installed

kind, folder = sys.argv[1], Path(sys.argv[2])
project = tomli.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
oldest = project["requires-python"].removeprefix(">=")

# conda-forge's torch for the CPU is a tenth the size of PyPI's.
specs = [f"python {oldest}.*"] if kind == "oldest" else ["python >=3.14", "pytorch-cpu", "torchvision"]
prefix = ensure_installed("python", specs, print)
venv = [prefix / "bin/python", "-m", "venv", "--clear", "--system-site-packages", folder]
subprocess.run(venv, check=True)
if kind == "newest":
    # torch needs conda's C++ library, and a wheel that is imported first would load the system's.
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "libstdcxx.pth").write_text(f"import ctypes; ctypes.CDLL('{prefix}/lib/libstdc++.so.6')\n")
declared = "\n".join([*project["dependencies"], *extras["s3"], *extras["docker"], *extras["llm"]])
floors = re.findall(r"^([\w.-]+)>=([\d.]+)", declared, re.MULTILINE) if kind == "oldest" else []
(folder / "floors.txt").write_text("".join(f"{name}=={floor}\n" for name, floor in floors))
pip = [folder / "bin/pip", "install", "--quiet", "--prefer-binary", "--constraint", folder / "floors.txt"]
for_examples = ["soxr", "timm", "transformers"] if kind == "newest" else []
subprocess.run([*pip, "--editable", ".[test]", *for_examples], check=True)
