"""Tiny packages in a folder, from which the real uv installs with no network."""

import io
import tarfile
import zipfile

# Its build waits for a file, or fails, as the variables say.
_BACKEND = """
import os, pathlib, shutil, time

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    folder = pathlib.Path(os.environ["UV_FIND_LINKS"])
    (folder / "building").touch()
    while (folder / "hold").exists():
        time.sleep(0.02)
    if (folder / "fail").exists():
        raise SystemExit("no compiler here")
    [wheel] = pathlib.Path().glob("*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
"""


class Packages:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.env = {"UV_FIND_LINKS": str(folder), "UV_OFFLINE": "1", "UV_CACHE_DIR": str(folder / ".cache")}

    def wheel(self, name, version, requires=(), size=0):
        """Its module has `VERSION`, and its program `NAME-version` prints that."""
        file, content = _wheel(name, version, requires, size)
        (self.folder / file).write_bytes(content)

    def source(self, name, version):
        """Building it makes the file `building` here, waits while `hold` exists, and fails if `fail` does."""
        file, content = _wheel(name, version, (), 0)
        files = {
            "PKG-INFO": _metadata(name, version, ()).encode(),
            "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
            "backend.py": _BACKEND.encode(),
            file: content,
        }
        with tarfile.open(self.folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for path, data in files.items():
                member = tarfile.TarInfo(f"{name}-{version}/{path}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def _metadata(name, version, requires):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {one}" for one in requires)]) + "\n"


def _wheel(name, version, requires, size):
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\n\ndef main():\n    print(VERSION)\n",
        f"{name}/filling": version[0] * size,
        f"{about}/METADATA": _metadata(name, version, requires),
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{name}-version = {name}:main\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{about}/RECORD"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", buffer.getvalue()
