"""The files that come with shardfleet, and shardfleet itself as a wheel."""

import io
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

Files = dict[str, bytes]

_PACKAGE = Path(__file__).parents[2]
_PACKED = _PACKAGE / "files"
_ROOT = _PACKED if _PACKED.is_dir() else _PACKAGE.parents[1]  # a wheel's copy, or the checkout's own
_ROLES = ("broker_setup", "consumers", "monitoring", "producers", "demo/requests.jsonl", "compose*.yaml")


def _below(path: Path) -> Iterator[Path]:
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (one for one in paths if one.is_file() and "__pycache__" not in one.relative_to(path).parts)


def shipped(*patterns: str) -> Files:
    """Read the files that come with shardfleet and match these patterns, with all below a matching folder."""
    files = {}
    for pattern in patterns:
        for match in sorted(_ROOT.glob(pattern)):
            for path in _below(match):
                files[path.relative_to(_ROOT).as_posix()] = path.read_bytes()
    return files


def template(name: str, /, **values: object) -> bytes:
    """Fill in each `@@name@@` of a template. The values must already be quoted for its language."""
    text = (Path(__file__).parent / "templates" / name).read_text()
    return re.sub(r"@@(\w+)@@", lambda match: str(values[match[1]]), text).encode()


def own_wheel() -> Files:
    """Pack the running shardfleet as a wheel, so that an image needs neither an index nor a checkout."""
    installed = metadata.distribution("shardfleet")
    stem = f"shardfleet-{installed.version}"
    files = {
        f"shardfleet/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes() for path in _below(_PACKAGE)
    }
    files |= {f"shardfleet/files/{name}": content for name, content in shipped(*_ROLES).items()}
    about = {name: installed.read_text(name) or "" for name in ("METADATA", "WHEEL", "entry_points.txt")}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in about.items()}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in (*files, record)).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return {f"{stem}-py3-none-any.whl": buffer.getvalue()}
