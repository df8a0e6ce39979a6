"""RunPod's serverless endpoints, as far as `fleet gc` needs them."""

import fnmatch
from typing import NamedTuple

from shardfleet.fleet.providers.api import Api, Limit, Vendor, as_number, safe_text
from shardfleet.fleet.providers.base import ProviderError
from shardfleet.fleet.providers.runpod import ACCOUNT, RUNPOD, all_rows

JOBS = Vendor("RunPod", "https://api.runpod.ai", "SHARDFLEET_RUNPOD_JOBS_URL", "RUNPOD_API_KEY")
_HEALTH = Limit("health", 0.1)


class Endpoint(NamedTuple):
    id: str
    name: str
    jobs: int | None  # queued or running; None when that cannot be told


class Endpoints:
    def __init__(self) -> None:
        self._api = Api(RUNPOD)
        self._jobs = Api(JOBS)

    def named(self, pattern: str) -> list[Endpoint]:
        return [
            Endpoint(
                row["id"], safe_text(row["name"]), self._open_jobs(row["id"]) if _has_queue(row) else None
            )
            for row in all_rows(self._api, "/v2/serverless", "endpoints")
            if isinstance(row.get("name"), str) and fnmatch.fnmatchcase(row["name"], pattern)
        ]

    def delete_if_idle(self, endpoint: Endpoint) -> bool:
        # A delete cancels jobs without asking, and one may have arrived since the listing was shown.
        if self._open_jobs(endpoint.id) != 0:
            return False
        reply = self._api.call("DELETE", f"/v2/serverless/{endpoint.id}", ACCOUNT)
        if reply.status not in (200, 204, 404):
            raise ProviderError(self._api.describe(reply))
        return True

    def _open_jobs(self, endpoint_id: str) -> int | None:
        try:
            jobs = self._jobs.call("GET", f"/v2/{endpoint_id}/health", _HEALTH).body.get("jobs")
        except ProviderError:
            return None
        if not isinstance(jobs, dict):
            return None
        queued, running = as_number(jobs.get("inQueue")), as_number(jobs.get("inProgress"))
        return None if queued is None or running is None else int(queued + running)


def _has_queue(row: dict[str, object]) -> bool:
    return row.get("type", "QUEUE") == "QUEUE"
