"""Relay each shard to a RunPod serverless endpoint that already exists, and commit what it returns.

Export RUNPOD_API_KEY, and use `runpod_endpoint.py:Relay` as the handler, with the param `endpoint`.
The worker's `input` holds `shard` (the id), `fields`, `files` (name to base64) and every other param.
Its `output` is written as JSON, or as bytes if it has `file_base64`; its `counts` are counted.
"""

import base64
import json
import os
import random
import re
import time
from contextlib import suppress
from typing import Any

import httpx
import tenacity

from shardfleet import PermanentError, Shard

JOBS_URL = "https://api.runpod.ai"
MAX_REQUEST_BYTES = 10_000_000
GIVEN_UP = ("FAILED", "CANCELLED", "TIMED_OUT")


class EndpointError(RuntimeError):
    pass


class NotAcceptedError(EndpointError):
    """The request had no effect, so even a submit can be sent again."""


class NoAnswerError(EndpointError):
    """The request may or may not have had an effect."""


class Relay:
    def __init__(
        self,
        endpoint: str,
        poll_seconds: float = 2.0,
        job_seconds: float = 600.0,
        queue_seconds: float = 3600.0,
        **worker_params: Any,
    ) -> None:
        if not re.fullmatch(r"[\w-]+", str(endpoint), re.ASCII):
            raise ValueError("`endpoint` is the endpoint's id, such as 5x3k9w2qv1abcd; not its name or URL.")
        self.key = os.environ.get("RUNPOD_API_KEY", "").strip()
        if not re.fullmatch(r"[!-~]+", self.key):
            raise ValueError("Export your RunPod API key as RUNPOD_API_KEY.")
        self.poll_seconds = poll_seconds
        self.patience = job_seconds + queue_seconds
        # With these, a job that no consumer comes back for still ends.
        self.policy = {"executionTimeout": int(job_seconds * 1000), "ttl": int((self.patience + 60) * 1000)}
        self.worker_params = worker_params
        url = httpx.URL(os.environ.get("SHARDFLEET_RUNPOD_JOBS_URL") or JOBS_URL)
        on_loopback = url.host in ("127.0.0.1", "::1", "localhost")
        if url.scheme != "https" and not on_loopback:
            raise ValueError("SHARDFLEET_RUNPOD_JOBS_URL is not an https:// URL. Unset it.")
        self.client = httpx.Client(
            base_url=url.join(f"/v2/{endpoint}"),
            headers={
                "Authorization": f"Bearer {self.key}",
                "Content-Type": "application/json",
                "User-Agent": "shardfleet",
            },
            timeout=30,
            trust_env=not on_loopback,
        )
        if self.call("GET", "/health") is None:
            raise ValueError(f"RunPod has no endpoint {endpoint}. Check the `endpoint` param.")

    def __call__(self, shard: Shard) -> None:
        ticket = json.loads(shard.checkpoint.read_text()) if shard.checkpoint else {}
        job = self.call("GET", f"/status/{ticket['job']}") if ticket else None
        if job is None or job.get("status") in GIVEN_UP:
            ticket, job = self.submit(shard), {}
        while job.get("status") != "COMPLETED":
            job = self.poll(ticket)
        write_result(shard, job.get("output"))

    def submit(self, shard: Shard) -> dict[str, Any]:
        too_large = PermanentError(
            f"{shard.id} is over RunPod's 10 MB for a request. List its URL in a manifest column instead."
        )
        if sum(path.stat().st_size for path in shard.inputs) > MAX_REQUEST_BYTES:
            raise too_large
        files: dict[str, str] = {}
        for position, path in enumerate(shard.inputs):
            name = f"{position}-{path.name}" if path.name in files else path.name
            files[name] = base64.b64encode(path.read_bytes()).decode()
        request = self.worker_params | {"shard": shard.id, "fields": dict(shard.fields), "files": files}
        body = json.dumps({"input": request, "policy": self.policy}).encode()
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
        # Each submit that arrives is a job to pay for, so one that may have arrived is not repeated here.
        job = self.call("POST", "/run", body, repeat_on=(NotAcceptedError,))
        if not job or not job.get("id"):
            raise EndpointError("RunPod gave no job id. Has the endpoint been deleted?")
        ticket = {"job": job["id"], "deadline": time.time() + self.patience}
        try:
            (shard.scratch / "job.json").write_text(json.dumps(ticket))
            shard.save_checkpoint(shard.scratch / "job.json")
        except Exception:
            self.cancel(ticket)  # nobody could find it again
            raise
        return ticket

    def poll(self, ticket: dict[str, Any]) -> dict[str, Any]:
        time.sleep(self.poll_seconds * random.uniform(0.8, 1.2))
        job = self.call("GET", f"/status/{ticket['job']}")
        if job is None:
            raise EndpointError(f"Job {ticket['job']} has expired, and its outcome is unknown.")
        if job.get("status") in GIVEN_UP:
            raise EndpointError(f"Job {ticket['job']} is {job['status']}: {self.quote(job.get('error'))}")
        if job.get("status") != "COMPLETED" and time.time() > ticket["deadline"]:
            self.cancel(ticket)
            raise EndpointError(
                f"Job {ticket['job']} was still {job.get('status')} after {self.patience:g} s, and was "
                "cancelled. Check that the endpoint may start workers, or raise `queue_seconds`."
            )
        return job

    def cancel(self, ticket: dict[str, Any]) -> None:
        with suppress(EndpointError):
            self.call("POST", f"/cancel/{ticket['job']}")

    def call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        repeat_on: tuple[type[Exception], ...] = (NotAcceptedError, NoAnswerError),
    ) -> dict[str, Any] | None:
        """The reply, or None for a 404."""
        wait = self.poll_seconds
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(repeat_on),
            stop=tenacity.stop_after_attempt(8),
            wait=tenacity.wait_exponential(multiplier=wait, max=15 * wait) + tenacity.wait_random(0, wait),
            reraise=True,
        )
        return retrying(self.send, method, path, body)

    def send(self, method: str, path: str, body: bytes | None) -> dict[str, Any] | None:
        try:
            response = self.client.request(method, path, content=body)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotAcceptedError(f"Cannot reach RunPod: {error}") from None
        except httpx.HTTPError as error:
            raise NoAnswerError(f"RunPod did not answer {path}: {error}") from None
        status = response.status_code
        if status == 404:
            return None
        if response.is_success:
            with suppress(ValueError):
                if isinstance(reply := response.json(), dict):
                    return reply
            raise NoAnswerError(f"RunPod's answer to {path} is not a JSON object.")
        kind = NotAcceptedError if status == 429 else NoAnswerError if status >= 500 else EndpointError
        advice = " Check RUNPOD_API_KEY." if status in (401, 403) else ""
        raise kind(f"RunPod answered {status} to {path}: {self.quote(response.text)}{advice}")

    def quote(self, text: object) -> str:
        return str(text or "no detail").replace(self.key, "***")[:2000]


def write_result(shard: Shard, output: Any) -> None:
    if output is None:
        raise PermanentError("The job completed with no output. The worker has to return its result.")
    details = output if isinstance(output, dict) else {}
    if "file_base64" in details:
        shard.output.write_bytes(base64.b64decode(details["file_base64"], validate=True))
    else:
        shard.output.write_text(json.dumps(output, ensure_ascii=False), encoding="utf-8")
    shard.count(**(details.get("counts") or {}))
