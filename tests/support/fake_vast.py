"""A loopback stand-in for Vast.ai, written from its published API and never compared with the real one."""

import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.fake_vendor import Answer, FakeVendor, Instance, Request

_OPERATORS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, wanted: value in wanted,
    "notin": lambda value, wanted: value not in wanted,
}
_PLAIN_KEYS = ("type", "order", "limit", "allocated_storage")
_STATUSES = {"booting": "loading", "running": "running", "exited": "exited"}


class FakeVast(FakeVendor):
    name = "vast"
    search_route = ("POST", "/api/v0/bundles/")
    list_route = ("GET", "/api/v1/instances/")
    create_route = ("PUT", r"/api/v0/asks/\d+/")
    destroy_route = ("DELETE", r"/api/v0/instances/\d+/")

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.stock = 12
        self.gaps: dict[str, float] = {}  # by method
        self.throttled = 0
        self.cuda = 13.0
        self.arch = "nvidia"
        self.status_msg: str | None = None
        self._last_call: dict[str, float] = {}

    @property
    def env(self) -> dict[str, str]:
        return {"SHARDFLEET_VAST_URL": self.url, "VAST_API_KEY": self.key}

    def half_the_pages(self, request: Request, serve: Callable[[], Answer]) -> Answer:
        """The listing ends early, and claims that it is at its end."""
        body = serve().body
        return Answer(
            200, body | {"instances": body["instances"][: len(self.alive) // 2], "next_token": None}
        )

    def failed_create_with_contract(self, request: Request, serve: Callable[[], Answer]) -> Answer:
        boots, self.boots = self.boots, False
        contract = serve().body["new_contract"]
        self.boots = boots
        self.instances[str(contract)].status = "stopped"
        return Answer(200, {"success": False, "new_contract": contract})

    def _new_id(self) -> str:
        return str(7_000_000 + len(self.instances))

    def _inside(self, instance: Instance) -> dict[str, str]:
        return {"CONTAINER_ID": instance.id, "CONTAINER_API_KEY": instance.key, "GPU_COUNT": "1"}

    def _serve(self, request: Request) -> Answer:
        number = "".join(re.findall(r"/(\d+)/$", request.path))
        route = (request.method, re.sub(r"/\d+/$", "/N/", request.path))
        instance = self.living(number)
        if request.key not in (self.key, instance and instance.key):
            if route == self.search_route:
                return _error(404, "auth_error", "Invalid user key")
            return _error(401, "auth_error", "Unauthorized")
        if request.at - self._last_call.get(request.method, -1e9) < self.gaps.get(request.method, -1e9):
            self.throttled += 1
            return Answer(429, "API requests too frequent endpoint threshold=4.5")
        self._last_call[request.method] = request.at

        if route == self.search_route:
            return Answer(200, {"offers": self._search(request.body)})
        if route == ("PUT", "/api/v0/asks/N/"):
            return self._create(int(number), request.body)
        if route == self.list_route:
            return self._list(request.query)
        if route == ("GET", "/api/v0/instances/"):
            return _error(410, "deprecated_endpoint", "Use /api/v1/instances/")
        if instance is None:
            return _error(404, "not_found", "Instance not found")
        if route == ("DELETE", "/api/v0/instances/N/"):
            self.remove(instance, request)
        elif route == ("PUT", "/api/v0/instances/reboot/N/"):
            self.reboot(instance)
        else:
            return Answer(404, "Not Found")
        return Answer(200, {"success": True})

    def _offers(self) -> list[dict[str, Any]]:
        taken = {instance.host for instance in self.alive if instance.command}
        return [
            {
                "id": 100 + host,
                "machine_id": host,
                "gpu_name": "RTX 4090" if host % 4 else "L40S",
                "num_gpus": 1,
                "gpu_arch": self.arch,
                "cuda_max_good": self.cuda,
                "gpu_ram": 24564 if host % 4 else 46068,
                "dph_total": self.price * (1 + (host - 1) / 100),
                "disk_space": 200,
                "reliability": 0.99,
                "inet_down": 100 * host,
                "geolocation": "Norway, NO",
                "verified": True,
                "external": False,
                "rentable": True,
                "rented": False,
            }
            for host in range(self.stock, 0, -1)
            if str(host) not in taken
        ]

    def _search(self, query: dict[str, Any]) -> list[dict[str, Any]]:
        tests = [(key, *test) for key in query if key not in _PLAIN_KEYS for test in query[key].items()]
        found = [o for o in self._offers() if all(_OPERATORS[op](o[key], value) for key, op, value in tests)]
        return found[: query.get("limit", 64)]

    def _create(self, offer_id: int, body: dict[str, Any]) -> Answer:
        env, command = body.get("env", {}), [body.get("onstart"), *body.get("args", ())]
        valid = (
            body.get("image")
            and body.get("runtype") == "args"
            and body.get("disk", 8) >= 8
            and len(body.get("label", "")) <= 256
            and len("".join(command)) <= 4096
            and isinstance(env, dict)
            and all(len(text) <= 256 for pair in env.items() for text in pair)
        )
        if not valid:
            return _error(400, "invalid_args", f"Invalid arguments: {body}")
        offer = next((offer for offer in self._offers() if offer["id"] == offer_id), None)
        if offer is None:
            return _error(
                404, "invalid_args", f"error 404/3603: no_such_ask Instance type {offer_id} is gone"
            )
        instance = self.add(body.get("label"), str(offer["machine_id"]), command, env)
        instance.price = offer["dph_total"]
        self.boot(instance)
        return Answer(200, {"success": True, "new_contract": int(instance.id)})

    def _list(self, query: dict[str, str]) -> Answer:
        after, size = query.get("after_token", "t0"), min(int(query.get("limit", 25)), self.page_size)
        if not re.fullmatch(r"t\d+", after):
            return _error(400, "invalid_args", "Bad token")
        later = [instance for instance in self.alive if int(instance.id) > int(after[1:])]
        page = later[:size]
        return Answer(
            200,
            {
                "success": True,
                "instances": [_row(instance, self.status_msg) for instance in page],
                "instances_found": len(page),
                "total_instances": len(self.alive),
                "next_token": f"t{page[-1].id}" if len(later) > size else None,
            },
        )


def _row(instance: Instance, status_msg: str | None) -> dict[str, Any]:
    return {
        "id": int(instance.id),
        "label": instance.label,
        "actual_status": instance.status or _STATUSES[instance.phase],
        "intended_status": "stopped" if instance.status == "stopped" else "running",
        # The worst that a host could say.
        "status_msg": status_msg
        or f"docker run {' '.join(f'-e {name}={value}' for name, value in instance.env.items())}",
        "machine_id": int(instance.host),
        "gpu_name": "RTX 4090",
        "dph_total": instance.price,
        "start_date": instance.created_at,
        "extra_env": [list(pair) for pair in instance.env.items()],
        "jupyter_token": instance.key,
    }


def _error(status: int, error: str, message: str) -> Answer:
    return Answer(status, {"success": False, "error": error, "msg": message})
