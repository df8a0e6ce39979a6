"""A snapshot is a zip file, named by its hash. It begins with a manifest, and has the files under `code/`."""

import hashlib
import io
import json
import logging
import os
import stat
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardfleet.output.records import FLEET_FOLDER
from shardfleet.snapshot.files import OWN_FOLDER, code_files, is_a_key
from shardfleet.spec.errors import StoreError, UsageError, newer_format
from shardfleet.spec.run import Run, run_or_step
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Store
from shardfleet.text.display import one_line, some_of
from shardfleet.usercode.imports import handler_file

log = logging.getLogger(__name__)

FORMAT = 2
_CODE = "code"
_MODE_SHIFT = 16  # a zip entry keeps its Unix mode in the high bits of `external_attr`
_NOT_FOR_HOSTS = {"fleet", "base_dir", "after", "pool", "priority"}


class Snapshot(NamedTuple):
    content: bytes
    files: int

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


class DependencyLock(NamedTuple):
    requirements: list[str]  # as the run gave them
    pins: str  # a requirements file, with versions and hashes


class Unpacked(NamedTuple):
    runs: list[Run]  # those that consumers serve
    locks: list[DependencyLock | None]  # one for each
    ca_pem: str | None


def pack(
    run: Run,
    max_size: int,
    secrets: Mapping[str, str],
    *,
    locks: Sequence[DependencyLock | None] = (),
    ca_pem: str | None = None,
) -> Snapshot:
    """The same files always give the same bytes.

    `secrets` maps each value that must not be sent to its name. A CA is public, but too long for a vendor's variables.
    """
    files = _contents(code_files(run, max_size), secrets)
    root = Path(os.path.commonpath([run.base_dir, *(path.parent for path in files)]))
    manifest = {
        "format": FORMAT,
        "base_dir": os.path.relpath(run.base_dir, root),
        "runs": [_keys_for_hosts(one) for one in run.served_runs],
        "locks": locks or [None] * len(run.served_runs),
        "ca_pem": ca_pem,
    }
    manifest_text = json.dumps(manifest, sort_keys=True).encode()
    _refuse_secrets("The run file", manifest_text, secrets)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("snapshot.json"), manifest_text, zipfile.ZIP_DEFLATED)
        for path, content in files.items():
            entry = zipfile.ZipInfo(f"{_CODE}/{path.relative_to(root).as_posix()}")
            entry.external_attr = (0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644) << _MODE_SHIFT
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return Snapshot(buffer.getvalue(), len(files))


def _contents(paths: Sequence[Path], secrets: Mapping[str, str]) -> dict[Path, bytes]:
    contents = {}
    keys = []
    for path in paths:
        try:
            str(path).encode()  # fails for a name that is not UTF-8
            content = path.read_bytes()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"Cannot send {one_line(str(path))}: {error}.", OWN_FOLDER) from None
        if is_a_key(path, content):
            keys.append(path.name)
            continue
        _refuse_secrets(one_line(str(path)), content, secrets)
        contents[path] = content
    if keys:
        log.warning("The snapshot leaves out what looks like a key: %s.", some_of(keys))
    return contents


def _keys_for_hosts(run: Run) -> dict[str, Any]:
    """With the data by its whole path, and the handler by its place in the snapshot."""
    keys = run.model_dump(exclude=_NOT_FOR_HOSTS, exclude_unset=True, exclude_none=True)
    keys |= {"name": run.name, "output": run.output_location}
    if run.manifest:
        keys["manifest"] = run.locate(run.manifest)
    if run.input:
        keys["input"] = [run.locate(pattern) for pattern in run.input_patterns]
    if run.handler and (file := handler_file(run.handler, run.base_dir)):
        keys["handler"] = f"{os.path.relpath(file, run.base_dir)}:{run.handler.rpartition(':')[2]}"
    return keys


def _refuse_secrets(what: str, content: bytes, secrets: Mapping[str, str]) -> None:
    for value, name in secrets.items():
        if os.fsencode(value) in content:
            raise UsageError(
                f"{what} holds the secret in {one_line(name)}, and would be copied to the output and to every host.",
                "Have the handler read it from a variable, and set that on a pool's hosts or name it in `fleet.env`.",
            )


def upload(store: Store, snapshot: Snapshot) -> None:
    store.write(_name(snapshot.sha256), snapshot.content)


def unpack(store: Store, sha256: str, target: Path) -> Unpacked:
    """Download the snapshot and, if it has the expected hash, put its files in `target`."""
    with _opened(store, sha256) as archive:
        manifest = _manifest_of(archive)
        for entry in archive.infolist()[1:]:
            os.chmod(archive.extract(entry, target), entry.external_attr >> _MODE_SHIFT)
    base_dir = target / _CODE / manifest["base_dir"]
    base_dir.mkdir(parents=True, exist_ok=True)
    runs = [run_or_step(keys | {"base_dir": str(base_dir)}) for keys in manifest["runs"]]
    return Unpacked(runs, _locks_in(manifest), manifest["ca_pem"])


def stored_locks(store: Store, sha256: str) -> list[DependencyLock | None]:
    with _opened(store, sha256) as archive:
        return _locks_in(_manifest_of(archive))


def _locks_in(manifest: Mapping[str, Any]) -> list[DependencyLock | None]:
    return [lock and DependencyLock(*lock) for lock in manifest["locks"]]


def _opened(store: Store, sha256: str) -> zipfile.ZipFile:
    place_of_format_1 = f"{FLEET_FOLDER}/bundles/{sha256}.zip"
    content = store.read(_name(sha256)) or store.read(place_of_format_1)
    where = f"{store.location}/{_name(sha256)}"
    if content is None:
        raise StoreError(
            f"The output is out of reach, or has lost its snapshot: {store.location}.",
            "Mount it at that path, or use a bucket.",
        )
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UsageError(
            f"{where} does not match its hash, so it was not run.", "Give `publish` or `fleet up` again."
        )
    return zipfile.ZipFile(io.BytesIO(content))


def _manifest_of(archive: zipfile.ZipFile) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(archive.read(archive.infolist()[0]))
    if manifest["format"] > FORMAT:
        raise newer_format("The snapshot", manifest["format"], FORMAT)
    if "run" in manifest:  # format 1
        manifest |= {"base_dir": ".", "runs": [manifest["run"]], "locks": [None]}
    return manifest


def _name(sha256: str) -> str:
    return f"{PRIVATE}/snapshots/{sha256}.zip"
