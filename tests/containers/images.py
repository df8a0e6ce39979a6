"""The images under test: the public ones where they can be pulled, else stand-ins built here and kept.

A stand-in is Debian with the same RabbitMQ and Redis as the local servers, laid out like the public image.
TEST_IMAGES=stand-in skips the pull.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomli

from shardfleet.servers.local.installer import ensure_servers_installed

ROOT = Path(__file__).parents[2]
EXTRAS = "docker,pool"
_BUILD_CACHE = "shardfleet-stand-in/app:cache"
_DEBIAN = ("--variant=minbase", "--include=python3,python3-pip,wget", "bookworm")
# Installing it would bring 200 MB of scripts and fonts for its web pages.
_UNPACK_PROMETHEUS = (
    "cd /tmp && apt-get download prometheus"
    " && dpkg --fsys-tarfile prometheus_*.deb | tar -x -C / ./usr/bin/prometheus && rm prometheus_*.deb"
)
_UNNEEDED = ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man")
_UNNEEDED_OF_SERVERS = ("man", "include", "conda-meta", "perl5", "doc", "src", "examples", "*.a")

_SERVERS = {
    "RABBITMQ_IMAGE": """
        ENV PATH=/opt/servers/lib/rabbitmq/sbin:/opt/servers/bin:/usr/bin:/bin HOME=/var/lib/rabbitmq LANG=C.UTF-8
        USER 999:999
        CMD ["rabbitmq-server"]
    """,
    "REDIS_IMAGE": """
        ENV PATH=/opt/servers/bin:/usr/bin:/bin
        USER 999:999
        WORKDIR /data
    """,
    "PROMETHEUS_IMAGE": """
        USER 65534:65534
        ENTRYPOINT ["/usr/bin/prometheus"]
    """,
}
_PYTHON = """
    COPY . /wheels
    ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def public_images():
    """As compose.yaml pins them, by the variable that overrides each."""
    return dict(re.findall(r"\$\{(\w+_IMAGE):-([^}]+)}", (ROOT / "compose.yaml").read_text()))


def can_pull(image):
    try:
        return subprocess.run(["docker", "pull", image], capture_output=True, timeout=300).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def server_and_base_images():
    public = {name: public_images()[name] for name in (*_SERVERS, "BASE_IMAGE")}
    if os.environ.get("TEST_IMAGES") != "stand-in" and all(map(can_pull, public.values())):
        return public
    return stand_ins()


def stand_ins():
    servers, requirements = ensure_servers_installed(print), _requirements()
    root = _tag("root", _DEBIAN, _UNNEEDED_OF_SERVERS, (servers / ".installed").read_text())
    base = _tag("python", root, _PYTHON, requirements, (ROOT / "constraints.txt").read_text())
    images = {name: _tag(name.split("_")[0].lower(), root, steps) for name, steps in _SERVERS.items()}
    if not _exists(root) and (os.geteuid() != 0 or not shutil.which("debootstrap")):
        pytest.skip("The public images cannot be pulled, and building stand-ins needs debootstrap and root")
    with tempfile.TemporaryDirectory() as wheels:
        with ThreadPoolExecutor() as pool:
            importing = pool.submit(lambda: _exists(root) or _import_root(root, servers))
            if not _exists(base):
                _download_wheels(requirements, wheels)
            importing.result()
        _derive(base, root, _PYTHON, wheels)
        for name, image in images.items():
            _relabel(image, root, _SERVERS[name])
    return images | {"BASE_IMAGE": base}


def keep_as_build_cache(image):
    """Rename it, so that the next build finds its layers, and drop the one that was kept before."""
    if built := _exists(image):
        previous = _exists(_BUILD_CACHE)
        run("docker", "tag", image, _BUILD_CACHE)
        run("docker", "rmi", image)
        if previous and previous != built:
            subprocess.run(
                ["docker", "rmi", previous], capture_output=True
            )  # another checkout may be using it


def _tag(name, *ingredients):
    return f"shardfleet-stand-in/{name}:{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:10]}"


def _exists(image):
    """Its id, or nothing."""
    return run("docker", "images", "--quiet", image).strip()


def _derive(image, parent, steps, context):
    if not _exists(image):
        Path(context, "Dockerfile").write_text(f"FROM {parent}\n{steps}")
        run("docker", "build", "--force-rm", "--tag", image, context)


def _relabel(image, parent, steps):
    """One commit, where a build would make a slow one for each step."""
    if not _exists(image):
        container = run("docker", "create", parent, "true").strip()
        try:
            changes = [f"--change={step.strip()}" for step in steps.strip().splitlines()]
            run("docker", "commit", *changes, container, image)
        finally:
            run("docker", "rm", container)


def _requirements():
    table = tomli.loads((ROOT / "pyproject.toml").read_text())
    project = table["project"]
    return [
        *table["build-system"]["requires"],
        *project["dependencies"],
        *(one for extra in EXTRAS.split(",") for one in project["optional-dependencies"][extra]),
    ]


def _download_wheels(requirements, folder):
    """Baked into the base, so that building consumers/Dockerfile on it needs no network."""
    options = ["--python-version=3.11", "--only-binary=:all:", f"--constraint={ROOT / 'constraints.txt'}"]
    run(sys.executable, "-m", "pip", "download", "--dest", folder, *options, *requirements)


def _import_root(image, servers):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        run("debootstrap", *_DEBIAN, root)
        run("chroot", root, "sh", "-c", _UNPACK_PROMETHEUS)
        for name in _UNNEEDED:
            shutil.rmtree(root / name, ignore_errors=True)
        unneeded = shutil.ignore_patterns(*_UNNEEDED_OF_SERVERS)
        shutil.copytree(servers, root / "opt/servers", symlinks=True, ignore=unneeded)
        for script in (
            root / "opt/servers/lib/rabbitmq/sbin/rabbitmq-defaults",
            root / "opt/servers/bin/erl",
        ):
            text = re.sub(r"(?m)^SYS_PREFIX=.*", "SYS_PREFIX=", script.read_text())
            script.write_text(text.replace(str(servers), "/opt/servers"))
        owners = {"var/lib/rabbitmq": 999, "var/log/rabbitmq": 999, "data": 999, "prometheus": 65534}
        for name, owner in owners.items():
            (root / name).mkdir()
            os.chown(root / name, owner, owner)
        with subprocess.Popen(
            ["tar", "--numeric-owner", "-C", root, "-c", "."], stdout=subprocess.PIPE
        ) as tar:
            run("docker", "import", "-", image, stdin=tar.stdout)
        assert tar.returncode == 0


if __name__ == "__main__":  # to have them ready before the tests
    server_and_base_images()
