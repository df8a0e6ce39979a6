"""Answer an OpenAI batch file through a [sidecar], such as vLLM, in the OpenAI batch output format.

pip install 'shardfleet[llm]' vllm
"""

from typing import Any

from shardfleet import PermanentError
from shardfleet.llm.client import ModelServer

# A row is data, so it must not name another host, or a path that controls the server.
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")


class Generate:
    """`model` replaces the one that each request names, since the sidecar serves no other."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.server = ModelServer(key_env="VLLM_API_KEY")  # the server inherits it, and then asks for it

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        if "custom_id" not in row or row.get("url") not in PATHS or not isinstance(row.get("body"), dict):
            raise PermanentError(f"A request needs `custom_id`, `body` and a `url` among {', '.join(PATHS)}.")
        body = {key: value for key, value in row["body"].items() if key not in ("stream", "stream_options")}
        reply = await self.server.post(row["url"].removeprefix("/v1"), body | {"model": self.model})
        request_id = reply.request_id or reply.body.get("id")
        return {
            "id": f"batch_req_{row['custom_id']}",
            "custom_id": row["custom_id"],
            "response": {"status_code": reply.status, "request_id": request_id, "body": reply.body},
            "error": None,
        }

    async def close(self) -> None:
        await self.server.close()
