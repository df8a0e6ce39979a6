"""What a job may use of its host."""

from types import SimpleNamespace

import psutil
import pytest

from shardfleet.host import cgroups, files
from shardfleet.host.gpu.selection import usable_gpus
from shardfleet.servers.local.folder import HostFolder
from shardfleet.spec.gpu import Gpu

TASK = "system.slice/slurmstepd.scope/job_7/step_0/user/task_0"
LAYOUTS = {
    "v2, on a parent": (
        f"0::/{TASK}",
        {
            f"{TASK}/cpu.max": "max 100000", f"{TASK}/memory.max": "max",
            "system.slice/slurmstepd.scope/job_7/cpu.max": "250000 100000",
            "system.slice/slurmstepd.scope/job_7/memory.max": "4096", "system.slice/memory.max": "9999",
        },
    ),
    "v2, seeing the host's path": ("0::/docker/abc", {"cpu.max": "300000 100000", "memory.max": "4096"}),
    "v1": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/\n0::/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "300000", "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000",
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
            "memory/slurm/job_7/memory.limit_in_bytes": "4096",
        },
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_smallest_limit_on_the_way_up_counts(layout, tmp_path, monkeypatch):
    membership, files = LAYOUTS[layout]
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert (min(cgroups.core_limits()), min(cgroups.memory_limits())) == (3, 4096)


def test_a_slurm_job_uses_only_the_cards_that_it_was_granted():
    cards = [Gpu(uuid=f"GPU-{n}", index=n, vendor="nvidia") for n in range(2)]
    job = {"SLURM_JOB_ID": "7"}
    assert usable_gpus(cards, job, None) == []
    assert usable_gpus(cards, job, "all") == cards
    assert usable_gpus(cards, job | {"SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": "1"}, None) == cards[1:]
    assert (
        usable_gpus(cards[:1], job | {"SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": "0"}, None) == cards[:1]
    )


def test_the_servers_data_stays_off_a_network_home(tmp_path, monkeypatch):
    home, local = tmp_path / "nfs/home", tmp_path / "local"
    local.mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(home.parent), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(files, "_LOCAL_DISKS", (str(home.parent), str(local)))
    assert HostFolder.in_home(home).path.is_relative_to(local)
    assert HostFolder.for_sharing(home, "abc").path.is_relative_to(local)
    assert HostFolder.in_home(tmp_path / "own").path.is_relative_to(tmp_path / "own")
