"""The consumer's memory while gigabytes pass through it."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.bench import PATIENCE, Bench, launch
from benchmarks.results import Result, Row
from shardfleet.host.ports import free_port
from tests.support.project import Project
from tests.support.servers import Minio
from tests.support.waiting import wait_for

LIMIT_MB = 300


def measure(bench: Bench) -> Result:
    size, port, peaks = bench.scaled(2 * 10**9, 10**8), free_port(), {}
    with Minio(bench.folder / "minio-large") as minio:
        for name, output, piece in [
            ("a folder of 200 files on disk", "out", size // 200),
            ("a folder of 200 files in MinIO", f"{minio.new_bucket()}/out", size // 200),
            ("a folder of 2 files in MinIO", f"{minio.new_bucket()}/out", size // 2),
        ]:
            with bench.project() as project:
                os.truncate(project.write("site/large.bin", ""), size)
                words = ["-u", "-m", "http.server", port, "--bind", "127.0.0.1", "--directory", "site"]
                server = launch(project, sys.executable, *words)
                wait_for(lambda: "Serving" in server.text, "the web server")  # noqa: B023
                project.env |= minio.env | {"AWS_SESSION_TOKEN": ""}
                command = ["split", "-b", str(piece), "{input}", "{output}/"]
                url = f"http://127.0.0.1:{port}/large.bin"
                peaks[name] = _peak(project, command=command, writes="folder", input=url, output=output)
                project.file.unlink()
    return Result(
        f"A command cuts one input of {size / 1e9:g} GB, from a web server, into a folder. The figure is "
        "the consumer process's peak resident memory.",
        [
            Row(
                f"Consumer's memory, to {name}, MB",
                {"shardfleet": [peak]},
                f"under {LIMIT_MB}",
                peak < LIMIT_MB,
            )
            for name, peak in peaks.items()
        ],
    )


def _peak(project: Project, **keys: Any) -> float:
    project.configure(handler=None, requires={"gpus": 0}, **keys)
    run, peaks = project.start("run", "run.toml"), [0.0]

    def has_ended() -> bool:
        with suppress(psutil.Error, OSError):
            for child in psutil.Process(run.pid).children():
                status = Path(f"/proc/{child.pid}/status").read_text()
                if "shardfleet.consumer" in child.cmdline() and (
                    peak := re.search(r"VmHWM:\s*(\d+)", status)
                ):
                    peaks.append(int(peak[1]) * 1024 / 1e6)
        return run.poll() is not None

    wait_for(has_ended, "the run to end", PATIENCE)
    run.finish()
    return max(peaks)
