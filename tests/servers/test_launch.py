from types import SimpleNamespace

import psutil
import pytest

from shardfleet.host.machine import is_on_network_disk
from shardfleet.servers.config import Passwords
from shardfleet.servers.local.commands import DATA, RabbitSpec, prepare_rabbit


def test_the_brokers_data_is_kept_until_its_minor_version_changes(tmp_path):
    def start(version):
        (tmp_path / version / "conda-meta").mkdir(parents=True)
        (tmp_path / version / f"conda-meta/rabbitmq-server-{version}-h0_0.json").touch()
        prepare_rabbit(tmp_path / version, RabbitSpec(data.parent, 1, 2, 3, Passwords(), "cookie"))

    data = tmp_path / "rabbitmq" / DATA
    data.mkdir(parents=True)
    start("4.2.5")
    start("4.2.9")
    assert data.exists()
    start("4.4.0")
    assert not data.exists()


@pytest.mark.parametrize(
    "kind", ["nfs4", "dvs", "virtiofs", "9p", "fuse", "fuse.sshfs", "ext4", "overlay", "tmpfs"]
)
def test_only_known_disks_are_local(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype=kind)])
    assert is_on_network_disk(tmp_path) == (kind not in ("ext4", "overlay", "tmpfs"))
