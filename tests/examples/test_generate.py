import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from consumers.generate import Generate
from shardfleet import Run
from shardfleet.testing import run_shard

RUN_FILE = Path(__file__).parents[2] / "producers/generate.toml"


@pytest.fixture
def asked(monkeypatch):
    """The prompts that a server was sent. It echoes a body, after failing with the prompt's `statuses`."""
    prompts = []

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(data)
            status = [*body["statuses"], 200][prompts.count(body["prompt"])]
            if self.headers["Authorization"] != "Bearer the-servers-key":
                status = 401
            prompts.append(body["prompt"])
            self.send_response(status)
            self.send_header("X-Request-Id", f"req-{body['prompt']}")
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("SHARDFLEET_SIDECAR_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("VLLM_API_KEY", "the-servers-key")
        yield prompts
        server.shutdown()


def request(name, *statuses, url="/v1/completions"):
    body = {"model": "theirs", "prompt": name, "statuses": statuses, "stream": True}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}) + "\n"


def test_a_busy_server_is_asked_again_and_a_refusal_is_final(asked, tmp_path):
    lines = [request("busy", 429), request("refused", 400), request("stray", url="/sleep"), request("fine")]
    (tmp_path / "in.jsonl").write_text("".join(lines))
    rows = {"keep": [], "retries": 1, "max_failed_rows": 2}
    result = run_shard(
        Generate, tmp_path / "in.jsonl", each="row", rows=rows, params={"model": "ours"}, suffix=".jsonl"
    )

    busy, fine = map(json.loads, result.output.read_text().splitlines())
    body = {"model": "ours", "prompt": "fine", "statuses": []}
    assert fine == {
        "id": "batch_req_fine",
        "custom_id": "fine",
        "response": {"status_code": 200, "request_id": "req-fine", "body": body},
        "error": None,
    }
    assert (busy["custom_id"], len(result.failed_rows)) == ("busy", 2)
    assert sorted(asked) == ["busy", "busy", "fine", "refused"]


@pytest.mark.skipif(
    not all(map(find_spec, ["torch", "transformers", "accelerate", "fastapi", "openai"])),
    reason="transformers[serving] is not installed",
)
def test_the_run_file_on_a_real_server(project, need_model):
    need_model(Run.load(RUN_FILE).params["model"], "model.safetensors")
    serve = (
        f"{Path(sys.executable).with_name('transformers')} serve {{model}} --host 127.0.0.1 --port {{port}}"
    )
    project.env["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
    project.cli("run", RUN_FILE, "--output", "out", "--sidecar", f"command={serve}")
    files = sorted(project.out.glob("data/*.jsonl"))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert [line["custom_id"] for line in lines] == ["france", "planet", "colours", "python"]
    assert "Paris" in lines[0]["response"]["body"]["choices"][0]["message"]["content"]
