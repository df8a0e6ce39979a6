"""What the controller and its machines tell each other through the store, so that it needs no server."""

from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from shardfleet.fleet.state import FORMAT
from shardfleet.output.records import FLEET_FOLDER
from shardfleet.storage.base import Store

_FUNDING = f"{FLEET_FOLDER}/funding.json"
_EXIT_REPORTS = f"{FLEET_FOLDER}/farewells"


class Funding(BaseModel):
    format: int = FORMAT
    until: float | None  # when the fleet, as it stands, reaches `max_spend`


class ExitReport(BaseModel):
    """Why a machine destroyed itself."""

    format: int = FORMAT
    at: float
    kind: Literal["unneeded", "cannot_load", "broken"]
    reason: str


class Notes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._written: Funding | None = None

    def fund(self, until: float | None) -> None:
        """Tell the machines when the money runs out."""
        if self._written is not None:
            before = self._written.until
            # Some stores ration the writes to one name, so a change of under a second is not written.
            if before == until or (before and until and abs(before - until) < 1):
                return
        self._written = None  # unknown, if the write fails
        funding = Funding(until=until)
        self._store.write(_FUNDING, funding.model_dump_json().encode())
        self._written = funding

    def funded_until(self) -> float | None:
        """Return when the money runs out, or None for no limit. A damaged note counts as no money."""
        content = self._store.read(_FUNDING)
        if not content:
            return None
        try:
            return Funding.model_validate_json(content).until
        except ValueError:
            return 0.0

    def write_exit_report(self, label: str, exit_report: ExitReport) -> None:
        self._store.create(f"{_EXIT_REPORTS}/{label}.json", exit_report.model_dump_json().encode())

    def exit_reports(self, labels: Collection[str]) -> dict[str, ExitReport]:
        if not labels:
            return {}
        found = {}
        for entry in self._store.list(_EXIT_REPORTS):
            label = entry.name.rpartition("/")[2].removesuffix(".json")
            if label in labels and entry.size < 65536:
                with suppress(ValueError):
                    found[label] = ExitReport.model_validate_json(self._store.read(entry.name) or b"")
        return found
