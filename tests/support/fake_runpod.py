"""A loopback stand-in for RunPod's pods, endpoints and job queue, written from its published API.

It has never been compared with the real one.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tests.support.fake_vendor import Answer, FakeVendor, Instance, Request

_CREATE_FIELDS = {
    "name",
    "image",
    "cloud",
    "dataCenterIds",
    "disk",
    "gpu",
    "env",
    "entrypoint",
    "cmd",
    "registry",
}
_STATUSES = {"booting": "PROVISIONING", "running": "RUNNING", "exited": "EXITED"}
_NO_CAPACITY = "There are no longer any instances available with the requested specifications."


def shout(request: dict[str, Any]) -> Any:
    text = b"".join(map(base64.b64decode, request["files"].values())).decode()
    return {"text": text.upper(), "counts": {"letters": len(text)}}


@dataclass
class Job:
    id: str
    request: dict[str, Any]
    status: str = "IN_QUEUE"


@dataclass
class Endpoint:
    id: str
    name: str
    type: str = "QUEUE"
    worker: Callable[[dict[str, Any]], Any] = shout
    held: bool = False  # jobs stay in progress
    jobs: dict[str, Job] = field(default_factory=dict)


class FakeRunPod(FakeVendor):
    name = "runpod"
    search_route = ("GET", "/v2/catalog/gpus")
    list_route = ("GET", "/v2/pods")
    create_route = ("POST", "/v2/pods")
    destroy_route = ("DELETE", r"/v2/pods/\w+")
    submit_route = ("POST", r"/v2/\w+/run")
    status_route = ("GET", r"/v2/\w+/status/[\w-]+")
    health_route = ("GET", r"/v2/\w+/health")

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.capacity = {"NVIDIA GeForce RTX 4090": 12, "NVIDIA L40S": 12, "AMD Instinct MI300X OAM": 12}
        self.pod_key_may = {"delete", "podTerminate", "stop", "podStop"}
        self.cuda = "13.0"  # the newest that any host's driver supports
        self.broken_rule: str | None = None
        self.endpoints: dict[str, Endpoint] = {}

    @property
    def env(self) -> dict[str, str]:
        return {
            "SHARDFLEET_RUNPOD_URL": self.url,
            "SHARDFLEET_RUNPOD_JOBS_URL": self.url,
            "RUNPOD_API_KEY": self.key,
        }

    def add_endpoint(self, name: str, **traits: Any) -> Endpoint:
        endpoint = Endpoint(f"ep{len(self.endpoints)}", name, **traits)
        self.endpoints[endpoint.id] = endpoint
        return endpoint

    def half_the_pages(self, request: Request, serve: Callable[[], Answer]) -> Answer:
        """The listing stops early, with no cursor for the rest."""
        pods = serve().body["pods"][: len(self.alive) // 2]
        return Answer(200, {"pods": pods, "pagination": {"hasNextPage": True, "nextCursor": None}})

    def _new_id(self) -> str:
        return f"pod{len(self.instances):05}"

    def _inside(self, instance: Instance) -> dict[str, str]:
        return {"RUNPOD_POD_ID": instance.id, "RUNPOD_API_KEY": instance.key, "RUNPOD_GPU_COUNT": "1"}

    def _serve(self, request: Request) -> Answer:
        if not request.user_agent or request.user_agent.lower().startswith("python"):
            return Answer(403, "error code: 1010")
        collection, name, rest = [*request.path.removeprefix("/v2/").split("/", 2), "", ""][:3]
        pod = self.living(name) if collection == "pods" else None
        if request.path == "/graphql":
            return self._mutate(request)
        if request.key not in (self.key, pod and pod.key):
            return _problem(401, "Invalid API key")
        route = (request.method, request.path)
        if route == self.search_route:
            return Answer(200, {"gpus": self._catalog(request.query.get("minCudaVersion"))})
        if route == self.create_route:
            return self._create(request.body)
        if route == self.list_route:
            return self._page("pods", [_row(each) for each in self.alive], request)
        if pod:
            return self._serve_pod(pod, request)
        if route == ("GET", "/v2/serverless"):
            rows = [{"id": each.id, "name": each.name, "type": each.type} for each in self.endpoints.values()]
            return self._page("endpoints", rows, request)
        if request.method == "DELETE" and collection == "serverless" and self.endpoints.pop(name, None):
            return Answer(204)
        if collection in self.endpoints:
            return _serve_queue(self.endpoints[collection], name, rest, request)
        return _problem(404, "Not found")

    def _catalog(self, cuda: str | None = None) -> list[dict[str, Any]]:
        kinds = [
            ("NVIDIA L40S", "L40S", 48, 1.1),
            ("NVIDIA GeForce RTX 4090", "RTX 4090", 24, 1.0),
            ("NVIDIA B200", "B200", 180, 0.5),
            ("AMD Instinct MI300X OAM", "MI300X", 192, 0.9),
        ]
        return [
            {
                "id": gpu,
                "name": name,
                "manufacturer": gpu.split()[0],
                "memory": memory,
                "secure": True,
                "community": True,
                "price": {"secure": self.price * markup, "community": self.price * markup / 2},
                "availability": "HIGH"
                if gpu in self.capacity and float(cuda or 0) <= float(self.cuda)
                else "NONE",
            }
            for gpu, name, memory, markup in kinds
        ]

    def _mutate(self, request: Request) -> Answer:
        pattern = r'mutation \{ (podTerminate|podStop)\(input: \{podId: "(\w+)"\}\) (\{ id \})? \}'
        mutation, pod_id, fields = re.fullmatch(pattern, request.body["query"]).groups()
        pod = self.living(pod_id)
        if pod is None or request.key != pod.key or mutation not in self.pod_key_may:
            return Answer(200, {"errors": [{"message": "Unauthorized"}], "data": {mutation: None}})
        if bool(fields) != (mutation == "podStop"):
            return Answer(400, {"errors": [{"message": "Wrong selection of subfields"}]})
        if mutation == "podTerminate":
            self.remove(pod, request)
        else:
            pod.status = "EXITED"
            pod.kill()
        return Answer(200, {"data": {mutation: fields and {"id": pod.id}}})

    def _create(self, body: dict[str, Any]) -> Answer:
        if set(body) - _CREATE_FIELDS or not {"name", "image", "gpu"} <= set(body) or len(body["env"]) > 50:
            return _problem(422, "Validation failed", errors=[{"value": body}])
        if self.broken_rule:
            return _problem(400, self.broken_rule)
        gpu = body["gpu"]["id"]
        if sum(pod.host == gpu for pod in self.alive) >= self.capacity.get(gpu, 0):
            return _problem(400, _NO_CAPACITY)
        pod = self.add(body["name"], gpu, [*body["entrypoint"], *body["cmd"]], body["env"])
        prices = next(kind["price"] for kind in self._catalog() if kind["id"] == gpu)
        pod.price = prices[body.get("cloud", "SECURE").lower()] * body["gpu"]["count"]
        self.boot(pod)
        return Answer(201, _row(pod))

    def _serve_pod(self, pod: Instance, request: Request) -> Answer:
        action = "delete" if request.method == "DELETE" else (request.body or {}).get("action")
        if request.key == pod.key and action not in self.pod_key_may:
            return _problem(403, "Forbidden")
        if request.method == "DELETE":
            self.remove(pod, request)
            return Answer(204)
        if request.body == {"action": "stop"}:
            pod.status = "EXITED"
            pod.kill()
        elif request.body == {"action": "restart"}:
            if pod.phase != "running":
                return _problem(409, "The pod is not running")
            self.reboot(pod)
        return Answer(200, _row(pod))

    def _page(self, key: str, rows: list[dict[str, Any]], request: Request) -> Answer:
        later = [row for row in rows if row["id"] > request.query.get("cursor", "")]
        page, more = later[: self.page_size], len(later) > self.page_size
        paging = {"hasNextPage": more, "nextCursor": page[-1]["id"] if more else None}
        return Answer(200, {key: page, "pagination": paging})


def _serve_queue(endpoint: Endpoint, action: str, job_id: str, request: Request) -> Answer:
    if action == "health":
        statuses = [job.status for job in endpoint.jobs.values()]
        jobs = {"inQueue": statuses.count("IN_QUEUE"), "inProgress": statuses.count("IN_PROGRESS")}
        return Answer(200, {"jobs": jobs, "workers": {"idle": 1, "running": 0}})
    if action == "run":
        job = Job(f"job-{len(endpoint.jobs)}", request.body["input"])
        endpoint.jobs[job.id] = job
        return Answer(200, {"id": job.id, "status": job.status})
    job = endpoint.jobs.get(job_id)
    if job is None or job.status == "EXPIRED" or not re.fullmatch("status|cancel", action):
        return _problem(404, "Job not found")
    if job.status != "CANCELLED":
        job.status = "CANCELLED" if action == "cancel" else "IN_PROGRESS" if endpoint.held else job.status
    if job.status == "CANCELLED" or endpoint.held:
        return Answer(200, {"id": job.id, "status": job.status})
    try:
        if job.status != "FAILED":
            output = endpoint.worker(job.request)
            job.status = "COMPLETED"
            return Answer(200, {"id": job.id, "status": job.status, "output": output})
        error = "failed earlier"
    except Exception as failure:
        job.status, error = "FAILED", str(failure)
    return Answer(200, {"id": job.id, "status": job.status, "error": error})


def _row(pod: Instance) -> dict[str, Any]:
    status = pod.status or _STATUSES[pod.phase]
    return {
        "id": pod.id,
        "name": pod.label or "",
        "status": status,
        "cost": 0 if status == "EXITED" else pod.price,
        "gpu": {"id": pod.host, "count": 1},
        "dataCenterId": "EU-RO-1",
        "createdAt": datetime.fromtimestamp(pod.created_at, timezone.utc).isoformat().replace("+00:00", "Z"),
        "runtime": None,
        "env": pod.env,
    }


def _problem(status: int, detail: str, **more: Any) -> Answer:
    return Answer(status, {"title": "Error", "status": status, "detail": detail, **more})
