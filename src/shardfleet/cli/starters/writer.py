"""`init`: write starter files, and say what to do next. It replaces nothing of the user's."""

from pathlib import Path
from typing import NamedTuple

from shardfleet.cli.starters import clusters, schema
from shardfleet.cli.starters.project import RUN_FILE, example_project, first_project
from shardfleet.cli.starters.shipped import Files
from shardfleet.host.files import write_private
from shardfleet.servers.compose import env_file, setup
from shardfleet.servers.compose.stack import Stack
from shardfleet.spec.errors import UsageError
from shardfleet.spec.pool import checked_pool_name
from shardfleet.spec.run import Run
from shardfleet.text.display import one_line, some_of

KINDS = ("project", "compose", "slurm", "kubernetes", "schema")
_ALWAYS_FRESH = (schema.FILE, f"{clusters.WHEELS}/", "kubernetes/code.json")  # derived, and nobody edits them


class Started(NamedTuple):
    written: list[str]
    kept: list[str]
    advice: str
    commands: list[str]


def start(
    folder: Path, kind: str, example: str | None, run_file: Path | None, pool: str | None = None
) -> Started:
    kind = kind.strip().lower()
    if kind not in KINDS:
        raise UsageError(f"There is no kind `{one_line(kind)[:80]}`.", f"Choose one of: {', '.join(KINDS)}.")
    if name := checked_pool_name(pool):
        if kind not in ("compose", "kubernetes") or example or run_file:
            raise UsageError("--pool goes with `compose` or `kubernetes`, and needs no run file or example.")
        return _start_pool(folder, kind, name)
    if kind == "schema":
        _write(folder, schema.schema_files())
        return Started([schema.FILE], [], "Make this the first line of a run file:", [schema.DIRECTIVE])
    written = []
    commands = []
    file = None
    if kind != "project" and not example:
        file = run_file or _run_file_in(folder)
    if file is None:
        project = example_project(example) if example else first_project()
        project[RUN_FILE] = f"{schema.DIRECTIVE}\n".encode() + project[RUN_FILE]
        project |= schema.schema_files()
        if taken := _taken(folder, project):
            raise UsageError(
                f"This folder already has another {some_of(taken)}.", "Run `init` in an empty folder."
            )
        _write(folder, project)
        written = list(project)
        file = folder / RUN_FILE
        if example and kind in ("project", "slurm"):
            commands.append("pip install -r requirements.txt")
    if kind == "project":
        return Started(written, [], "Next:", [*commands, f"shardfleet run {RUN_FILE}"])
    file = file.absolute()
    files, advice, rest = _for_cluster(kind, Run.load(file), file, folder)
    kept = _write(folder, files)
    if kind == "compose":
        _configure_compose(folder, run=str(file))
    written += [name for name in files if name not in kept]
    return Started(written, kept, advice, commands + rest)


def _start_pool(folder: Path, kind: str, pool: str) -> Started:
    if kind == "compose":
        _require_no_other_stack(folder)
        files = clusters.compose_files()
        advice = "For GPUs, first `shardfleet services configure --gpus nvidia`. Next:"
        commands = [
            "docker compose build consumer",
            "docker compose up --detach --wait --scale consumer=4",
            'eval "$(shardfleet services env --compose)"',
            f"shardfleet publish RUN_FILE --pool {pool}",
        ]
    else:
        files = clusters.kubernetes_pool_files(pool)
        advice = (
            f"Name your servers in {clusters.SECRET_FILE}, and Prometheus in kubernetes/scaler.yaml. "
            "Push the image, and name it in kubernetes/pool.yaml:"
        )
        commands = [f"docker build -f {clusters.DOCKERFILE} -t {pool} .", "kubectl apply -f kubernetes/"]
    kept = _write(folder, files)
    if kind == "compose":
        _configure_compose(folder, pool=pool)
    return Started([name for name in files if name not in kept], kept, advice, commands)


def _require_no_other_stack(folder: Path) -> None:
    theirs = folder / "compose.yaml"
    if theirs.exists() and b"SHARDFLEET_" not in theirs.read_bytes():
        raise UsageError(
            "This folder has a compose.yaml of another stack.", "Move it, or the project, elsewhere."
        )


def _run_file_in(folder: Path) -> Path | None:
    found = sorted(
        path
        for path in folder.glob("*.toml")
        if b"output" in path.read_bytes() and path.name != "pyproject.toml"
    )
    if folder / RUN_FILE in found:
        return folder / RUN_FILE
    if len(found) > 1:
        raise UsageError(
            f"There are several run files: {some_of([one.name for one in found])}.", "Name one with --run."
        )
    return next(iter(found), None)


def _for_cluster(kind: str, run: Run, file: Path, folder: Path) -> tuple[Files, str, list[str]]:
    """Return the files for this kind of cluster, a line of advice, and the commands to run next."""
    if kind == "slurm":
        advice = (
            f"Check the sizes and the partition in {clusters.SLURM_SCRIPT}. Then, where there is internet:"
        )
        return (
            clusters.slurm_files(run, file),
            advice,
            ["shardfleet services install", f"sbatch {clusters.SLURM_SCRIPT}"],
        )
    if kind == "compose":
        _require_no_other_stack(folder)
        commands = [
            "docker compose build consumer",
            "docker compose up --detach --wait",
            "docker compose run --rm producer --wait",
        ]
        return (
            clusters.compose_files(),
            "For GPUs, first `shardfleet services configure --gpus nvidia`. Next:",
            commands,
        )
    name = clusters.label_of(run)
    volume = ""
    if not clusters.config_map_data(run, file):
        volume = f"Put this folder on a ReadWriteMany volume, claimed as `{name}`. "
    commands = [f"docker build -f {clusters.DOCKERFILE} -t {name} .", "kubectl apply -f kubernetes/"]
    return (
        clusters.kubernetes_files(run, file),
        f"{volume}Push the image, and name it in kubernetes/job.yaml:",
        commands,
    )


def _taken(folder: Path, files: Files) -> list[str]:
    """Return the names that already exist with other content."""
    taken = []
    for name, content in files.items():
        path = folder / name
        if not path.exists() or name.startswith(_ALWAYS_FRESH):
            continue
        if not path.is_file() or path.read_bytes() != content:
            taken.append(name)
    return taken


def _write(folder: Path, files: Files) -> list[str]:
    """Write the files whose names are not taken, and return the names that are."""
    try:
        taken = _taken(folder, files)
        if clusters.DOCKERFILE in files:
            for old in (folder / clusters.WHEELS).glob("shardfleet-*.whl"):
                old.unlink()
        for name in files.keys() - taken:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name == clusters.SECRET_FILE:
                write_private(folder / name, files[name].decode())
            else:
                (folder / name).write_bytes(files[name])
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}.", "Run `init` in a folder of yours."
        ) from None
    return taken


def _configure_compose(folder: Path, *, run: str | None = None, pool: str | None = None) -> None:
    values = env_file.parse(env_file.read_text(folder))
    data = None
    if "SHARDFLEET_DATA" not in values:
        data = str(folder / "data" if pool else folder)
    choices = setup.StackOptions(run=run, data=data, pool=pool, own_file=clusters.COMPOSE_OVERRIDE)
    setup.configure(Stack(folder, values), choices)
