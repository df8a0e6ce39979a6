"""Make a second environment for the tests: `oldest` or `newest`, in the folder that is named.

oldest: the first Python that shardfleet supports, with each dependency at its declared floor.
newest: the latest Python, with nothing pinned.
"""

import re
import subprocess
import sys
from pathlib import Path

import tomli

from shardfleet.servers.install import ensure_installed

kind, folder = sys.argv[1], Path(sys.argv[2])
project = tomli.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
oldest = project["requires-python"].removeprefix(">=")

prefix = ensure_installed("python", [f"python {oldest}.*" if kind == "oldest" else "python >=3.14"], print)
subprocess.run([prefix / "bin/python", "-m", "venv", "--clear", folder], check=True)
declared = "\n".join([*project["dependencies"], *extras["s3"], *extras["docker"]])
floors = re.findall(r"^([\w.-]+)>=([\d.]+)", declared, re.MULTILINE) if kind == "oldest" else []
(folder / "floors.txt").write_text("".join(f"{name}=={floor}\n" for name, floor in floors))
pip = [folder / "bin/pip", "install", "--quiet", "--prefer-binary", "--constraint", folder / "floors.txt"]
subprocess.run([*pip, "--editable", ".[test]"], check=True)
