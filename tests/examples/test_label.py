"""The `label` example, against llama.cpp and a real model."""

import json

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet.cli.starters.writer import start
from shardfleet.host.ports import free_port
from shardfleet.servers.local.installer import ensure_installed
from tests.llm.gguf_model import MODEL, write_model
from tests.support.waiting import wait_for


def is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_a_real_server_gives_typed_columns_as_a_sidecar_and_by_url(project, need_model):
    need_model(MODEL, "model.safetensors")
    programs = ensure_installed("llama", ["llama.cpp * cpu*"], print) / "bin"
    project.env["PATH"] = f"{programs}:{project.environment()['PATH']}"
    write_model(project.folder / "model.gguf")
    start(project.folder, "project", "label", None)
    port = free_port()
    words = ["llama-server", "--model", "model.gguf", "--host", "127.0.0.1", "--port", port, "--threads", 1]
    server = project.start_program(words)
    wait_for(lambda: is_ready(port), "the server")
    project.cli(
        "run", "run.toml", "--head", 3, "--llm", f"url=http://127.0.0.1:{port}/v1", "--output", "by-url"
    )
    server.terminate()

    above, _, sidecar = project.file.read_text().partition("# [sidecar]")
    sidecar = sidecar.replace("# ", "").replace('"--host"', '"--threads", "1", "--host"')
    project.file.write_text(above.replace("\nurl = ", "\n# url = ") + "[sidecar]" + sidecar)
    project.cli("run", "run.toml", "--head", 3)

    for output in ("by-url", "out"):
        table = pq.read_table(project.folder / output / "data")
        assert [table[name].type for name in ("sentiment", "is_a_complaint")] == [pa.string(), pa.bool_()]
        assert set(table["sentiment"].to_pylist()) <= {"positive", "negative", "neutral"}
        counts = json.loads(project.cli("status", output, "--json").stdout)["counts"]
        assert counts["rows_out"] == 3
        assert counts["tokens"] == sum(table["input_tokens"].to_pylist() + table["output_tokens"].to_pylist())
