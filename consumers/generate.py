"""Answer an OpenAI batch file through a [sidecar], such as vLLM, in the OpenAI batch output format.

pip install shardfleet vllm
"""

import os
from typing import Any

import httpx

from shardfleet import PermanentError

# A row is data, so it must not name another host, or a path that controls the server.
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
WORTH_RETRYING = (408, 409, 429)


class Generate:
    """`model` replaces the one that each request names, since the sidecar serves no other."""

    def __init__(self, model: str) -> None:
        self.model = model
        key = os.environ.get("VLLM_API_KEY")  # the server inherits it, and then asks for it
        self.client = httpx.AsyncClient(
            base_url=os.environ["SHARDFLEET_SIDECAR_URL"],
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,  # `[rows] timeout` applies
            # `concurrency` is the limit. Searching a pool of idle connections costs more than a new one.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy cannot reach this host's loopback
        )

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        if "custom_id" not in row or row.get("url") not in PATHS or not isinstance(row.get("body"), dict):
            raise PermanentError(f"A request needs `custom_id`, `body` and a `url` among {', '.join(PATHS)}.")
        body = {key: value for key, value in row["body"].items() if key not in ("stream", "stream_options")}
        answer = await self.client.post(row["url"], json=body | {"model": self.model})
        if not answer.is_success:
            refused = answer.is_client_error and answer.status_code not in WORTH_RETRYING
            kind = PermanentError if refused else RuntimeError
            raise kind(f"The server answered {answer.status_code}: {answer.text[:500]}")
        reply = answer.json()
        request_id = answer.headers.get("x-request-id") or reply.get("id")
        return {
            "id": f"batch_req_{row['custom_id']}",
            "custom_id": row["custom_id"],
            "response": {"status_code": answer.status_code, "request_id": request_id, "body": reply},
            "error": None,
        }

    async def close(self) -> None:
        await self.client.aclose()
