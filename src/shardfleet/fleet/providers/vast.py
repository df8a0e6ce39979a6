"""Machines rented on Vast.ai."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shardfleet.fleet import labels
from shardfleet.fleet.providers.api import Api, Limit, Reply, Vendor, as_number, safe_text
from shardfleet.fleet.providers.base import (
    ApiPace,
    Launch,
    Machine,
    MachineState,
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

VAST = Vendor("Vast.ai", "https://console.vast.ai", "SHARDFLEET_VAST_URL", "VAST_API_KEY")

_SEARCH = Limit("search", 1.0)
_CREATE = Limit("create", 4.5)
_LIST = Limit("list", 1.0)
_REBOOT = Limit("reboot", 1.0)
_DESTROY = Limit("destroy", 3.0)
_OPERATORS = ("eq", "neq", "gt", "gte", "lt", "lte", "in", "notin")
_OUR_SEARCH_KEYS = ("type", "order", "limit", "allocated_storage", "gpu_name", "num_gpus", "dph_total")
# Healthy progress says "pull" and "manifest" too, so a failed pull needs a word of each kind.
_ERROR_WORD = re.compile("error|fail(ed|ure)|exception|traceback|permission denied", re.IGNORECASE)
_PULL_WORD = re.compile(
    "pull access denied|manifest|not found|unauthorized|no such image|repository does not exist",
    re.IGNORECASE,
)


class Vast(Provider):
    name = "vast"

    def __init__(
        self, fleet: FleetKeys | None = None, vram: int | None = None, key: str | None = None
    ) -> None:
        self._fleet = fleet
        self._query = _search_query(fleet, vram) if fleet else None
        if fleet:
            cuda = None if "cuda_max_good" in fleet.filter else fleet.cuda_floor
            self.search_terms = search_terms(cuda, vram)
        self._api = Api(VAST, key)
        factor = self._api.factor
        self.pace = ApiPace(
            batch=4,
            destroy_gap=_DESTROY.gap * factor,
            search_gap=120 * factor,
            settle=120 * factor,
            teardown_patience=180 * factor,
        )

    def offers(self) -> Sequence[Offer]:
        assert self._fleet is not None
        reply = self._api.call("POST", "/api/v0/bundles/", _SEARCH, json=self._query)
        if reply.status == 400:
            raise RejectedError(self._api.describe(reply), "Check [fleet.filter].")
        rows = reply.body.get("offers")
        if reply.status != 200 or not isinstance(rows, list):
            raise ProviderError(self._api.describe(reply))
        offers = []
        for row in rows:
            price = as_number(row.get("dph_total")) if isinstance(row, dict) else None
            if price and price <= (self._fleet.max_price or math.inf) and isinstance(row.get("id"), int):
                host = safe_text(row.get("machine_id") or row["id"])
                gpu = safe_text(row.get("gpu_name")) or None
                place = safe_text(row.get("geolocation")) or None
                offers.append(Offer(str(row["id"]), gpu, price, host, place))
        return sorted(offers, key=lambda offer: offer.price or 0)

    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        assert self._fleet is not None
        body = {
            "client_id": "me",
            "image": self._fleet.image,
            "label": label,
            "disk": _gigabytes(self._fleet),
            "env": dict(launch.env),
            "runtype": "args",
            "onstart": launch.command[0],  # in `args` mode, this replaces the image's entrypoint
            "args": launch.command[1:],
            "cancel_unavail": True,
        }
        reply = self._api.create("PUT", f"/api/v0/asks/{offer.id}/", _CREATE, body, launch.env)
        contract = reply.body.get("new_contract")
        problem = self._api.describe(reply)
        if isinstance(contract, int) and contract:
            if _succeeded(reply):
                return str(contract)
            raise UnsureCreateError(problem, str(contract))
        if "no_such_ask" in reply.detail:
            raise OfferGoneError(problem)
        if reply.status == 429:
            raise ProviderError(problem)
        if 400 <= reply.status < 500 and reply.status != 408:
            raise RejectedError(
                problem, "Check the account's credit, and `image`, `disk` and `env` in [fleet]."
            )
        raise UnsureCreateError(problem)

    def list(self, expected: Collection[str] = ()) -> Sequence[Machine]:
        return [_machine(row) for row in self._rows() if labels.run_of(row.get("label"))]

    def _rows(self) -> Iterator[dict[str, Any]]:
        query: dict[str, Any] = {"limit": 25, "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        rows: dict[int, dict[str, Any]] = {}
        while True:
            reply = self._api.call("GET", "/api/v1/instances/", _LIST, params=query)
            page = reply.body.get("instances")
            if not _succeeded(reply) or not isinstance(page, list):
                raise ProviderError(self._api.describe(reply))
            if not all(isinstance(row, dict) and isinstance(row.get("id"), int) for row in page):
                raise self._api.incomplete("a row has no id")
            known = len(rows)
            rows |= {row["id"]: row for row in page}
            if not reply.body.get("next_token"):
                break
            if len(rows) == known:
                raise self._api.incomplete("a page brought nothing new")
            query["after_token"] = reply.body["next_token"]
        total = as_number(reply.body.get("total_instances"))
        if total is None:
            raise self._api.incomplete(f"{len(rows)} rows of an unknown number")
        if len(rows) < total:
            raise self._api.incomplete(f"{len(rows)} rows of {int(total)}")
        return iter(rows.values())

    def restart(self, machine_id: str) -> None:
        reply = self._api.call("PUT", f"/api/v0/instances/reboot/{machine_id}/", _REBOOT, json={})
        if not _succeeded(reply):
            raise ProviderError(self._api.describe(reply))

    def destroy(self, machine_id: str) -> None:
        reply = self._api.call("DELETE", f"/api/v0/instances/{machine_id}/", _DESTROY)
        # A bare 404 is not enough: a bad key gives one too.
        if not (_succeeded(reply) or "not_found" in reply.detail or "no_such_instance" in reply.detail):
            raise ProviderError(self._api.describe(reply))


def destroy_this_instance() -> None:
    """Destroy the instance that this runs in, with the key that Vast.ai gives each instance for itself."""
    key = os.environ.get("CONTAINER_API_KEY")
    instance = os.environ.get("CONTAINER_ID")
    if key and instance:
        Vast(key=key).destroy(instance)


def _succeeded(reply: Reply) -> bool:
    return reply.status == 200 and reply.body.get("success") is True


def _gigabytes(fleet: FleetKeys) -> int:
    return math.ceil(fleet.disk / 10**9)


def _search_query(fleet: FleetKeys, vram: int | None) -> dict[str, Any]:
    query: dict[str, Any] = {
        "verified": {"eq": True},
        "external": {"eq": False},
        "rentable": {"eq": True},
        "rented": {"eq": False},
        "reliability": {"gte": 0.98},
        "disk_space": {"gte": _gigabytes(fleet)},
        "num_gpus": {"eq": fleet.gpus_per_machine},
        "type": "on-demand",
        "order": [["dph_total", "asc"]],
        "allocated_storage": _gigabytes(fleet),
        "limit": max(64, 2 * fleet.ramp[-1]),
    }
    if fleet.gpu_types:
        query["gpu_name"] = {"in": [name.replace("_", " ") for name in fleet.gpu_types]}
    else:
        query["gpu_arch"] = {"eq": "nvidia"}
    if fleet.cuda_floor:
        query["cuda_max_good"] = {"gte": float(fleet.cuda_floor)}
    if fleet.max_price:
        query["dph_total"] = {"lte": fleet.max_price}
    if vram:
        query["gpu_ram"] = {"gte": math.ceil(vram / 2**20)}
    for key, wanted in fleet.filter.items():
        if key in _OUR_SEARCH_KEYS:
            raise UsageError(
                f"[fleet.filter] cannot set `{key}`.",
                "Use `gpu_types`, `gpus_per_machine`, `max_price` and `disk` in [fleet].",
            )
        if isinstance(wanted, dict):
            test = wanted
        elif isinstance(wanted, list):
            test = {"in": wanted}
        else:
            test = {"eq": wanted}
        if not test or not set(test) <= set(_OPERATORS):
            raise UsageError(
                f"Bad operator for `{safe_text(key)}` in [fleet.filter].",
                f"Write it like `inet_down = {{ gte = 500 }}`, with one of: {', '.join(_OPERATORS)}.",
            )
        query[key] = test
    return query


def _machine(row: dict[str, Any]) -> Machine:
    pairs = row.get("extra_env") or ()
    env = {str(pair[0]): str(pair[1]) for pair in pairs if isinstance(pair, list) and len(pair) == 2}
    return Machine(
        id=str(row["id"]),
        label=row["label"],
        state=_state(row),
        gpu=safe_text(row.get("gpu_name")) or None,
        price=as_number(row.get("dph_total")),
        host=safe_text(row.get("machine_id")) or None,
        started_at=as_number(row.get("start_date")),
        output=env.get(labels.OUTPUT),
        detail=safe_text(f"{row.get('actual_status') or 'pending'} {row.get('status_msg') or ''}", env),
    )


def _state(row: dict[str, Any]) -> MachineState:
    status = row.get("actual_status")
    if status in ("stopped", "exited", "unknown", "offline") or row.get("intended_status") == "stopped":
        return "stopped"
    if status in ("running", "frozen"):
        return "running"
    message = str(row.get("status_msg"))
    if "OCI runtime create failed" in message:
        return "stopped"
    failed_pull = any(_ERROR_WORD.search(line) and _PULL_WORD.search(line) for line in message.splitlines())
    return "no image" if failed_pull else "booting"
