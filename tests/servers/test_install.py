"""Installing from a one-package channel on disk, so that no test needs the network."""

import asyncio
import io
import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfleet.host import files
from shardfleet.servers.local import installer
from shardfleet.servers.local.installer import ensure_installed, prefix_for
from shardfleet.spec.errors import UnreachableError


@pytest.fixture(autouse=True)
def channel(tmp_path, monkeypatch):
    folder = tmp_path / "channel/noarch"
    folder.mkdir(parents=True)
    index = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
    paths = {"paths_version": 1, "paths": [{"_path": "bin/tool", "path_type": "hardlink"}]}
    contents = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps(paths),
        "bin/tool": "tool",
    }
    with tarfile.open(folder / "tool-1-0.tar.bz2", "w:bz2") as package:
        for name, text in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            package.addfile(member, io.BytesIO(text.encode()))
    (folder / "repodata.json").write_text(json.dumps({"packages": {"tool-1-0.tar.bz2": index}}))
    monkeypatch.setattr(installer, "CHANNEL", folder.parent.as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return folder


def test_callers_at_once_install_once():
    said = []
    with ThreadPoolExecutor() as pool:
        (prefix,) = set(pool.map(lambda _: ensure_installed("tool", ["tool"], said.append), range(3)))
    assert (prefix / "bin/tool").read_text() == "tool"
    assert sum(line.startswith("Downloading 1 package") for line in said) == 1


def test_a_fresh_home_needs_no_second_download(channel, tmp_path, monkeypatch):
    prefix = ensure_installed("tool", ["tool"], print)
    (channel / "repodata.json").unlink()
    monkeypatch.setenv("SHARDFLEET_HOME", str(tmp_path / "fresh"))
    assert ensure_installed("tool", ["tool"], pytest.fail) == prefix


def test_what_a_killed_install_left_is_replaced():
    prefix = prefix_for("tool", ["tool"])
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/tool").write_text("to")
    assert (ensure_installed("tool", ["tool"], print) / "bin/tool").read_text() == "tool"


def test_it_works_inside_a_running_event_loop():
    async def notebook_cell():
        return ensure_installed("tool", ["tool"], print)

    assert (asyncio.run(notebook_cell()) / "bin/tool").exists()


def test_a_failed_fetch_points_to_your_own_servers(channel):
    (channel / "tool-1-0.tar.bz2").unlink()
    with pytest.raises(UnreachableError, match="SHARDFLEET_AMQP_URL and SHARDFLEET_REDIS_URL"):
        ensure_installed("tool", ["tool"], print)


def test_a_cache_that_has_no_locks_is_passed_over_for_a_local_disk(tmp_path, monkeypatch):
    def flock(file, operation):
        if "a cache" in os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"):
            raise OSError(524, "Unknown error 524")  # as on Cray's DVS

    monkeypatch.setattr(files.fcntl, "flock", flock)
    monkeypatch.setattr(files, "_LOCAL_DISKS", [tmp_path])
    monkeypatch.setattr(files, "is_on_network_disk", lambda _: False)
    prefix = ensure_installed("tools", ["tool"], print)
    assert (prefix / "bin/tool").exists() and "a cache" not in str(prefix)
