"""Whether downloads and uploads hide behind the handler."""

import os
import socket
import ssl
import time
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import boto3

from benchmarks.bench import PATIENCE, Bench, configure, first_start
from benchmarks.results import Result, Row
from benchmarks.workload import compute
from shardfleet.servers.certificates import issue_certificates
from shardfleet.servers.config import CA_FILE, CERTIFICATE_FILE, KEY_FILE
from tests.support.project import Project
from tests.support.proxy import Proxy
from tests.support.servers import Minio
from tests.support.web import WebServer

SHARD_BYTES = 1024 * 1024
SHARD_SECONDS = 1.0
TRANSFER_SHARE = 0.3


class Throttle(Proxy):
    """Each connection carries a shard's bytes, either way, in its share of the handler's time."""

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                time.sleep(len(data) / SHARD_BYTES * SHARD_SECONDS * TRANSFER_SHARE)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def measure(bench: Bench) -> Result:
    count = bench.scaled(12, 4)
    with Minio(bench.folder / "minio") as minio, Throttle(minio.url) as throttle:
        busy = bench.interleaved(
            {
                "shardfleet": partial(_shardfleet, bench, minio, throttle.url, count),
                "from HTTPS": partial(_from_https, bench, count),
                "serial worker": partial(_serial, bench, minio, throttle.url, count),
            }
        )
    https = busy.pop("from HTTPS")
    return Result(
        f"One consumer and {count} shards of 1 MiB in MinIO, behind a proxy that holds each download and upload "
        f"to {TRANSFER_SHARE:.0%} of the handler's time, measured from the first start to the last. Sleeping "
        f"for {SHARD_SECONDS:g} s stands in for GPU time. From HTTPS, each download takes "
        f"{2 * TRANSFER_SHARE:.0%} and the output is local.",
        [
            Row(
                "Handler busy with slow S3 transfers, %", busy, "97 or more", median(busy["shardfleet"]) >= 97
            ),
            Row(
                "Handler busy with slow HTTPS downloads, %",
                {"shardfleet": https},
                "97 or more",
                median(https) >= 97,
            ),
        ],
    )


def _filled_bucket(minio: Minio, count: int) -> str:
    bucket, client = minio.new_bucket().removeprefix("s3://"), minio.client()
    for number in range(count):
        client.put_object(Bucket=bucket, Key=f"in/{number}.bin", Body=os.urandom(SHARD_BYTES))
    return bucket


def _percent_busy(project: Project) -> float:
    """Over whole cycles, each of one shard and the gap after it."""
    handled = sum(row["seconds"] for row in project.notes("end")[:-1])
    return float(100 * handled / (project.notes("start")[-1]["at"] - first_start(project)))


def _shardfleet(bench: Bench, minio: Minio, endpoint: str, count: int) -> float:
    bucket = _filled_bucket(minio, count)
    with bench.project() as project:
        project.env |= minio.env | {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
        project.env["AWS_SESSION_TOKEN"] = ""
        configure(project, SHARD_SECONDS, input=f"s3://{bucket}/in", output=f"s3://{bucket}/out")
        project.cli("run", "run.toml", timeout=PATIENCE)
        return _percent_busy(project)


def _from_https(bench: Bench, count: int) -> float:
    with bench.project() as project:
        issue_certificates(project.folder, ["127.0.0.1"])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(project.folder / CERTIFICATE_FILE, project.folder / KEY_FILE)
        with WebServer(tls) as stores, Throttle(stores.url) as throttle:
            stores.files |= {f"{number}.bin": os.urandom(2 * SHARD_BYTES) for number in range(count)}
            project.env["SSL_CERT_FILE"] = str(project.folder / CA_FILE)
            configure(project, SHARD_SECONDS, input=f"{throttle.url}/{{0..{count - 1}}}.bin")
            project.cli("run", "run.toml", timeout=PATIENCE)
        return _percent_busy(project)


def _serial(bench: Bench, minio: Minio, endpoint: str, count: int) -> float:
    bucket = _filled_bucket(minio, count)
    client: Any = boto3.session.Session().client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=minio.env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=minio.env["AWS_SECRET_ACCESS_KEY"],
        region_name=minio.env["AWS_DEFAULT_REGION"],
    )
    with bench.project() as project:
        for number in range(count // 2):  # its cycles are all alike
            data = client.get_object(Bucket=bucket, Key=f"in/{number}.bin")["Body"].read()
            compute(str(project.folder), str(number), SHARD_SECONDS)
            client.put_object(Bucket=bucket, Key=f"out/{number}.bin", Body=data)
        return _percent_busy(project)
