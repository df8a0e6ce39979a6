"""Pods rented on RunPod, through REST v2."""

import json
import math
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Literal

from pydantic import TypeAdapter

from shardfleet.fleet import labels
from shardfleet.fleet.providers.api import Api, Limit, Vendor, as_number, safe_text
from shardfleet.fleet.providers.base import (
    REPORTED_MEMORY,
    ApiPace,
    Launch,
    Machine,
    Offer,
    OfferGoneError,
    Provider,
    ProviderError,
    RejectedError,
    UnsureCreateError,
    search_terms,
)
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_keys import FleetKeys
from shardfleet.text.display import suggestion

RUNPOD = Vendor("RunPod", "https://api.runpod.io", "SHARDFLEET_RUNPOD_URL", "RUNPOD_API_KEY")
ACCOUNT = Limit("account", 1.2)  # RunPod counts all of a user's calls together

_FILTERS = {"cloud": str, "minCudaVersion": str, "dataCenterIds": list, "registry": str, "manufacturer": str}
_NO_CAPACITY = re.compile(
    "no longer any instances available|does not have the resources|not enough free GPUs"
)
_CHECK_THE_REQUEST = "Check `image`, `disk` and `env` in [fleet], and [fleet.filter]."
_STATES: dict[str, Literal["running", "stopped"]] = {
    "RUNNING": "running",
    "EXITED": "stopped",
    "ERROR": "stopped",
}


class RunPod(Provider):
    name = "runpod"

    def __init__(self, fleet: FleetKeys | None = None, vram: int | None = None) -> None:
        self._fleet = fleet
        self._vram = vram or 0
        self._filter = _checked({"cloud": "SECURE"} | (fleet.filter if fleet else {}))
        if fleet and fleet.cuda_floor:
            self._filter.setdefault("minCudaVersion", fleet.cuda_floor)
        default_maker = "" if fleet and fleet.gpu_types else "NVIDIA"
        self._maker = self._filter.pop("manufacturer", default_maker).upper()
        self.search_terms = search_terms(self._filter.get("minCudaVersion"), vram)
        self._candidates: set[str] = set()
        self._refused: set[str] = set()  # those that gave a 400 which speaks of no shortage
        self._api = Api(RUNPOD)
        factor = self._api.factor
        self.pace = ApiPace(
            batch=12,
            destroy_gap=ACCOUNT.gap * factor,
            search_gap=30 * factor,
            settle=120 * factor,
            teardown_patience=180 * factor,
        )

    def offers(self) -> Sequence[Offer]:
        assert self._fleet is not None
        count = self._fleet.gpus_per_machine
        cloud = self._filter["cloud"].lower()
        query = {"include": "AVAILABILITY", "product": "POD", "count": count}
        query |= {key: self._filter[key] for key in ("cloud", "minCudaVersion") if key in self._filter}
        reply = self._api.call("GET", "/v2/catalog/gpus", ACCOUNT, params=query)
        rows = reply.body.get("gpus")
        if reply.status != 200 or not isinstance(rows, list):
            raise ProviderError(self._api.describe(reply))
        wanted = {name.replace("_", " ").lower() for name in self._fleet.gpu_types}
        offers = []
        for row in rows:
            if not (isinstance(row, dict) and row.get("id") and isinstance(row.get("price"), dict)):
                continue
            price = round((as_number(row["price"].get(cloud)) or 0) * count, 6)
            named = not wanted or wanted & {str(row["id"]).lower(), str(row.get("name")).lower()}
            in_stock = row.get(cloud) and row.get("availability") != "NONE"
            roomy = (as_number(row.get("memory")) or 0) * 2**30 * REPORTED_MEMORY >= self._vram
            right_maker = self._maker in str(row.get("manufacturer") or self._maker).upper()
            affordable = 0 < price <= (self._fleet.max_price or math.inf)
            if named and right_maker and in_stock and roomy and affordable:
                offers.append(
                    Offer(str(row["id"]), safe_text(row.get("name") or row["id"]), price, place=cloud)
                )
        self._candidates = {offer.id for offer in offers}
        # Refused ones go last, or a long list would be searched anew before its end is ever tried.
        return sorted(offers, key=lambda offer: (offer.id in self._refused, offer.price or 0))

    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        assert self._fleet is not None
        placement = dict(self._filter)
        gpu = {"id": offer.id, "count": self._fleet.gpus_per_machine}
        if cuda := placement.pop("minCudaVersion", None):
            gpu["minCudaVersion"] = cuda
        body = placement | {
            "name": label,
            "image": self._fleet.image,
            "disk": math.ceil(self._fleet.disk / 10**9),
            "gpu": gpu,
            "env": dict(launch.env),
            "entrypoint": launch.command[:1],
            "cmd": launch.command[1:],
        }
        reply = self._api.create("POST", "/v2/pods", ACCOUNT, body, launch.env)
        problem = self._api.describe(reply)
        if reply.status in (200, 201) and is_id(reply.body.get("id")):
            self._refused.clear()
            return str(reply.body["id"])
        if reply.status == 400 and not _NO_CAPACITY.search(reply.detail):
            self._refused.add(offer.id)
            if self._candidates <= self._refused:
                raise RejectedError(problem, f"Every GPU type was refused. {_CHECK_THE_REQUEST}")
        else:
            self._refused.discard(offer.id)
        if reply.status in (400, 403):
            raise OfferGoneError(problem)
        if reply.status == 429:
            raise ProviderError(problem)
        if reply.status == 402:
            raise RejectedError(problem, "Add credit to the RunPod account, then run `fleet up` again.")
        if 400 <= reply.status < 500 and reply.status != 408:
            raise RejectedError(problem, _CHECK_THE_REQUEST)
        raise UnsureCreateError(problem)

    def list(self, expected: Collection[str] = ()) -> Sequence[Machine]:
        rows = all_rows(self._api, "/v2/pods", "pods")
        # The listing gives no total, so a pod that we miss is asked for by its id.
        for pod in set(expected) - {row["id"] for row in rows}:
            reply = self._api.call("GET", f"/v2/pods/{pod}", ACCOUNT)
            if reply.status != 404 and reply.body.get("status") != "TERMINATED":
                raise self._api.incomplete(f"it leaves out the pod {pod}")
        alive = (row for row in rows if row.get("status") != "TERMINATED")
        return [_machine(row) for row in alive if labels.run_of(row.get("name"))]

    def restart(self, machine_id: str) -> None:
        self.act(machine_id, "restart")

    def act(self, machine_id: str, action: str) -> None:
        reply = self._api.call("POST", f"/v2/pods/{machine_id}/action", ACCOUNT, json={"action": action})
        if reply.status != 200:
            raise ProviderError(self._api.describe(reply))

    def destroy(self, machine_id: str) -> None:
        reply = self._api.call("DELETE", f"/v2/pods/{machine_id}", ACCOUNT)
        if reply.status not in (200, 204, 404):
            raise ProviderError(self._api.describe(reply))

    def mutate(self, machine_id: str, mutation: str, fields: str = "") -> None:
        """Send a GraphQL mutation for one pod. GraphQL reports a failure with status 200."""
        query = f"mutation {{ {mutation}(input: {{podId: {json.dumps(machine_id)}}}) {fields} }}"
        reply = self._api.call("POST", "/graphql", ACCOUNT, json={"query": query})
        if reply.status != 200 or reply.body.get("errors") or "data" not in reply.body:
            raise ProviderError(self._api.describe(reply))


def destroy_this_pod() -> None:
    """End the pod that this runs in. RunPod does not say what a pod's key may do, so each way is tried."""
    pod = os.environ.get("RUNPOD_POD_ID")
    if not pod or not os.environ.get(RUNPOD.key_variable):
        return
    runpod = RunPod()
    for way in (
        partial(runpod.destroy, pod),
        partial(runpod.mutate, pod, "podTerminate"),
        partial(runpod.act, pod, "stop"),  # which ends the GPU's charge, though not the disk's
    ):
        with suppress(ProviderError):
            way()
            return
    runpod.mutate(pod, "podStop", "{ id }")


def is_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[\w-]{1,128}", value, re.ASCII) is not None


def all_rows(api: Api, path: str, key: str) -> list[dict[str, Any]]:
    """Return the rows of every page of a listing, or raise if any may be missing."""
    query: dict[str, Any] = {}
    rows: dict[str, dict[str, Any]] = {}
    while True:
        reply = api.call("GET", path, ACCOUNT, params=query)
        page = reply.body.get(key)
        paging = reply.body.get("pagination", {"hasNextPage": False})
        if reply.status != 200 or not isinstance(page, list):
            raise ProviderError(api.describe(reply))
        if not all(isinstance(row, dict) and is_id(row.get("id")) for row in page):
            raise api.incomplete("a row has no id")
        known = len(rows)
        rows |= {row["id"]: row for row in page}
        if isinstance(paging, dict) and paging.get("hasNextPage") is False:
            return list(rows.values())
        if not isinstance(paging, dict) or not paging.get("nextCursor") or len(rows) == known:
            raise api.incomplete("it gives no way to its next page")
        query["cursor"] = paging["nextCursor"]


def _checked(table: dict[str, Any]) -> dict[str, Any]:
    for key, value in table.items():
        if key not in _FILTERS:
            fix = suggestion(key, _FILTERS) or f"Keys: {', '.join(_FILTERS)}."
            raise UsageError(f"RunPod has no filter `{safe_text(key)}`.", fix)
        if not isinstance(value, _FILTERS[key]) or (key == "cloud" and value not in ("SECURE", "COMMUNITY")):
            raise UsageError(
                f"Bad value for `{key}` in [fleet.filter].",
                'Examples: cloud = "COMMUNITY", minCudaVersion = "12.4", dataCenterIds = ["EU-RO-1"].',
            )
    return table


def _machine(row: dict[str, Any]) -> Machine:
    given = row.get("env")
    gpu = row.get("gpu")
    env = {name: str(value) for name, value in given.items()} if isinstance(given, dict) else {}
    try:
        started_at = TypeAdapter(datetime).validate_python(row.get("createdAt")).timestamp()
    except ValueError:
        started_at = None
    return Machine(
        id=row["id"],
        label=row["name"],
        state=_STATES.get(str(row.get("status")), "booting"),
        gpu=safe_text(gpu.get("id")) if isinstance(gpu, dict) else None,
        price=as_number(row.get("cost")) or None,  # 0 while stopped
        started_at=started_at,
        output=env.get(labels.OUTPUT),
        detail=safe_text(row.get("status")),
    )
