"""What runs a project on Slurm, on Kubernetes or under Compose."""

import json
import math
import re
import secrets
import shlex
import sys
from pathlib import Path

from shardfleet.cli.starters import schema
from shardfleet.cli.starters.shipped import Files, own_wheel, shipped, template
from shardfleet.snapshot.files import code_files
from shardfleet.spec.compat import module_command
from shardfleet.spec.errors import UsageError
from shardfleet.spec.grace import exit_patience
from shardfleet.spec.run import Run
from shardfleet.text import locations
from shardfleet.text.display import one_line

SLURM_SCRIPT = "run.sbatch"
DOCKERFILE = "Dockerfile.shardfleet"
COMPOSE_OVERRIDE = "compose.project.yaml"
WHEELS = ".shardfleet"
SECRET_FILE = "kubernetes/secret.yaml"
_LINGER = 10  # seconds past the consumers' end, for the servers to stop
_LARGEST_CONFIG_MAP = 200_000  # `kubectl apply` keeps a copy in an annotation, which holds 256 KiB
_CONFIG_MAP_KEY = re.compile(r"[-._a-zA-Z0-9]+")
_WRITTEN_BY_INIT = ("kubernetes", DOCKERFILE, SLURM_SCRIPT, schema.FILE, "requirements.txt")


def label_of(run: Run) -> str:
    return re.sub(r"[^a-z0-9]+", "-", run.name.lower())[:40].strip("-") or "shardfleet"


def _gpus(run: Run) -> int:
    return max(1 if one.requires.gpus is None else one.requires.gpus for one in run.served_runs)


def slurm_files(run: Run, file: Path) -> Files:
    script = Path(sys.executable).with_name("shardfleet")
    program = [str(script)] if script.is_file() else module_command("shardfleet")
    return {
        SLURM_SCRIPT: template(
            "slurm.sbatch",
            script=SLURM_SCRIPT,
            name=label_of(run),
            gres=f"#SBATCH --gres=gpu:{_gpus(run)}\n" if _gpus(run) else "",
            warning=f"USR1@{min(math.ceil(exit_patience(run)) + _LINGER, 65535)}",
            folder=shlex.quote(str(file.parent)),
            command=shlex.join([*program, "run", f"./{file.name}", "--share"]),
        )
    }


def _image_files() -> Files:
    return {
        DOCKERFILE: template("Dockerfile.txt"),
        "requirements.txt": b"# What your handler imports.\n",
        ".dockerignore": f"*\n!requirements.txt\n!{WHEELS}\n".encode(),
        f"{WHEELS}/.gitignore": b"*\n",
        **{f"{WHEELS}/{name}": content for name, content in own_wheel().items()},
    }


def compose_files() -> Files:
    stack = shipped("compose*.yaml", "broker_setup/*.conf", "monitoring/grafana", "monitoring/prometheus")
    return stack | _image_files() | {COMPOSE_OVERRIDE: template(COMPOSE_OVERRIDE)}


def config_map_data(run: Run, file: Path) -> dict[str, str] | None:
    """Return the run file and the handler's code by file name, or None if pods need a volume for them."""
    if run.steps or run.handler is None or "/" in run.handler.removeprefix("./"):
        return None
    if run.after or not all(locations.is_remote(place) for _, place in run.data_locations):
        return None
    folder = file.parent
    try:
        code = code_files(run, _LARGEST_CONFIG_MAP, [folder / name for name in _WRITTEN_BY_INIT])
    except UsageError:
        return None
    if not all(path == file or _is_source(path) for path in code):
        return None
    paths = {file, *code}
    if not all(path.parent == folder and _CONFIG_MAP_KEY.fullmatch(path.name) for path in paths):
        return None
    if sum(path.stat().st_size for path in paths) > _LARGEST_CONFIG_MAP:
        return None
    try:
        return {path.name: path.read_text("utf-8") for path in sorted(paths)}
    except UnicodeDecodeError:
        return None


def _is_source(path: Path) -> bool:
    """Any other file may be a key or data, and a ConfigMap is not private."""
    return path.suffix in (".py", ".md") or path.name == "pyproject.toml"


def kubernetes_files(run: Run, file: Path) -> Files:
    name = label_of(run)
    code = config_map_data(run, file)
    for what, place in run.data_locations:
        if place and not locations.is_remote(place) and not Path(place).is_relative_to(file.parent):
            raise UsageError(
                f"The {what} {one_line(place)} is outside {one_line(str(file.parent))}, so pods would not have it.",
                "Give a path inside that folder, or an s3:// URL.",
            )
    source = {"configMap": {"name": name}} if code else {"persistentVolumeClaim": {"claimName": name}}
    command = ["shardfleet", "run", f"./{file.name}".replace("$", "$$"), "--share"]
    limits: dict[str, str | int] = {"cpu": "4"}
    if gpus := _gpus(run):
        # A pod that cannot see its card must not use the CPU. --requires would replace each step's own.
        command += ["--gpus", f"0-{gpus - 1}"] if run.steps else ["--requires", f"gpus={gpus}"]
        limits["nvidia.com/gpu"] = gpus
    job = template(
        "job.yaml",
        name=json.dumps(name),
        grace=math.ceil(exit_patience(run)) + _LINGER,
        command=json.dumps(command),
        limits=json.dumps(limits),
        volume=json.dumps({"name": "job"} | source),
        image=f"{name}:latest",
    )
    files = {
        "kubernetes/job.yaml": job,
        SECRET_FILE: template("secret.yaml", name=json.dumps(name), secret=secrets.token_hex(32)),
        "kubernetes/.gitignore": b"secret.yaml\n",
    }
    if code:
        config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": code}
        files["kubernetes/code.json"] = json.dumps(config, indent=2).encode()
    return files | _image_files()


def kubernetes_pool_files(pool: str) -> Files:
    name = f"shardfleet-{pool}"
    # With no run, the gauge is absent. That counts as 0 only while the monitor can read every run.
    query = f'max(shardfleet_pool_consumers_wanted{{pool="{pool}"}}) or max(shardfleet_runs_unread == 0)'
    secret = template("secret.yaml", name=name, secret=secrets.token_hex(32)) + template("servers.yaml")
    return _image_files() | {
        "kubernetes/pool.yaml": template("pool.yaml", name=name, pool=pool),
        "kubernetes/scaler.yaml": template("scaler.yaml", name=name, query=json.dumps(query)),
        SECRET_FILE: secret,
        "kubernetes/.gitignore": b"secret.yaml\n",
    }
