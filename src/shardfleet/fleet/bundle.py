"""Packing the handler's folder and the run's keys into a zip file, which machines fetch from the store."""

import hashlib
import io
import json
import os
import stat
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardfleet.fleet.state import FORMAT
from shardfleet.output.records import FLEET_FOLDER
from shardfleet.spec.errors import StoreError, UsageError, newer_format
from shardfleet.spec.run import Run, run_or_step
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Store
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.units import show_size

_MANIFEST = "bundle.json"
_CODE = "code"
_MAX_FILES = 10_000
_MODE_SHIFT = 16  # a zip entry keeps its Unix mode in the high bits of `external_attr`
_MARKS_OF_NOT_CODE = ("pyvenv.cfg", "conda-meta", PRIVATE)
_OWN_FOLDER = "Give the handler a folder of its own, and keep models and data in the image or a bucket"


class Bundle(NamedTuple):
    content: bytes
    files: int

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


class Unpacked(NamedTuple):
    run: Run
    ca_pem: str | None


def pack(run: Run, ca_pem: str | None, secrets: Mapping[str, str]) -> Bundle:
    """Build the bundle. The same files always give the same bytes.

    `secrets` maps each value that must not be sent to the name of its variable.
    """
    assert run.fleet is not None
    _, root, handler = _layout(run)
    keys: dict[str, Any] = run.model_dump(exclude={"fleet", "base_dir", "after"}, exclude_none=True)
    keys |= {key: run.locate(keys[key]) for key in ("manifest", "output") if key in keys}
    if inputs := [run.locate(one) for one in run.input_patterns]:
        keys["input"] = inputs
    keys["handler"] = handler
    # The CA is public, but long: vendors limit the length of a variable.
    manifest = json.dumps({"format": FORMAT, "run": keys, "ca_pem": ca_pem}, sort_keys=True).encode()
    _refuse_secrets("The run file", manifest, secrets)
    files = code_files(run, run.fleet.max_code_size)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for path in files:
            try:
                content = path.read_bytes()
                name = f"{_CODE}/{path.relative_to(root).as_posix()}"
                name.encode()  # fails for a name that is not UTF-8
                entry = zipfile.ZipInfo(name)
                mode = 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644
                entry.external_attr = mode << _MODE_SHIFT
            except (OSError, UnicodeError) as error:
                raise UsageError(f"Cannot send {one_line(str(path))}: {error}.", f"{_OWN_FOLDER}.") from None
            _refuse_secrets(one_line(str(path)), content, secrets)
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return Bundle(buffer.getvalue(), len(files))


def upload(store: Store, bundle: Bundle) -> None:
    store.write(_name(bundle.sha256), bundle.content)


def fetch(store: Store, sha256: str, target: Path) -> Unpacked:
    """Download the bundle and, if it has the expected hash, unpack it into `target`."""
    content = store.read(_name(sha256))
    where = f"{store.location}/{_name(sha256)}"
    if content is None:
        raise StoreError(f"{where} is missing.")
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UsageError(f"{where} does not match its hash, so it was not run.", "Run `fleet up` again.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] > FORMAT:
            raise newer_format(where, manifest["format"], FORMAT)
        for entry in archive.infolist():
            if entry.filename != _MANIFEST:
                os.chmod(archive.extract(entry, target), entry.external_attr >> _MODE_SHIFT)
    (target / _CODE).mkdir(parents=True, exist_ok=True)
    return Unpacked(run_or_step(manifest["run"] | {"base_dir": str(target / _CODE)}), manifest["ca_pem"])


def _name(sha256: str) -> str:
    return f"{FLEET_FOLDER}/bundles/{sha256}.zip"


def _layout(run: Run) -> tuple[Path | None, Path, str | None]:
    """Return the folder to send, the folder that becomes the machine's `base_dir`, and the handler's name there."""
    base = Path(run.base_dir)
    if run.handler is None:
        scripts = [base / word for word in run.command or () if not os.path.isabs(word)]
        return (base if any(map(os.path.isfile, scripts)) else None), base, None
    source, _, name = run.handler.rpartition(":")
    if not source.endswith(".py"):
        top = source.split(".")[0]
        beside = (base / top).is_dir() or (base / f"{top}.py").is_file()
        return (base if beside else None), base, run.handler  # otherwise it is installed in the image
    file = Path(run.locate(os.path.expanduser(source)))
    if not file.is_file():
        raise UsageError(f"The handler's file {one_line(str(file))} does not exist.", "Check `handler`.")
    root = base if file.is_relative_to(base) else file.parent
    return file.parent, root, f"{file.relative_to(root).as_posix()}:{name}"


def code_files(run: Run, max_size: int, leave_out: Collection[Path] = ()) -> list[Path]:
    """List the files of the handler's folder, without hidden files, virtual environments and the run's data.

    Raises UsageError if they come to more than `max_size` bytes.
    """
    folder, _, _ = _layout(run)
    if folder is None:
        return []
    data = [run.outer_location, *(locations.split_glob(run.locate(one))[0] for one in run.input_patterns)]
    # Inputs that lie around the handler cannot be told from code.
    left_out = {Path(place) for place in data if not folder.is_relative_to(place)}
    left_out.update(leave_out)
    sizes: dict[Path, int] = {}
    total = 0
    for path in _walk(folder, folder.resolve(), left_out):
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if len(sizes) > _MAX_FILES:
            raise UsageError(f"{one_line(str(folder))} holds over {_MAX_FILES:,} files.", f"{_OWN_FOLDER}.")
        if total > max_size:
            largest = max(sizes, key=sizes.__getitem__)
            raise UsageError(
                f"{one_line(str(folder))} holds over {show_size(max_size)} to send; "
                f"{one_line(str(largest.relative_to(folder)))} is {show_size(sizes[largest])}.",
                f"{_OWN_FOLDER}, or raise `max_code_size` in [fleet].",
            )
    return list(sizes)


def _walk(folder: Path, top: Path, left_out: set[Path]) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(
            f"Cannot list {one_line(str(folder))}: {error.strerror}.", f"{_OWN_FOLDER}."
        ) from None
    for path in paths:
        if path.name.startswith(".") or path.name in ("__pycache__", "node_modules") or path in left_out:
            continue
        if path.is_symlink():
            # A link may lead to anything of the user's, so it has to stay among the visible files here.
            real = Path(os.path.realpath(path))
            if not (real.is_relative_to(top) and real.is_file()):
                continue
            if not any(part.startswith(".") for part in real.relative_to(top).parts):
                yield path
        elif path.is_file():
            yield path
        elif path.is_dir() and not any(os.path.exists(path / mark) for mark in _MARKS_OF_NOT_CODE):
            yield from _walk(path, top, left_out)


def _refuse_secrets(what: str, content: bytes, secrets: Mapping[str, str]) -> None:
    for value, name in secrets.items():
        if os.fsencode(value) in content:
            raise UsageError(
                f"{what} holds the secret in {name}, and would be copied to the store and to every machine.",
                "Move it to a hidden file such as .env, and name the variable in `env` to forward it.",
            )
