"""Synthetic NVIDIA cards for the stand-in NVML, which a test can change while processes are reading them."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

GIB = 1024**3
FAKE_NVML = Path(__file__).parent / "fake_nvml"


class Cards:
    """Give `env` to a subprocess and it sees `count` idle cards, with UUIDs that no other test has."""

    def __init__(self, folder: Path, count: int = 4, memory: int = 24 * GIB) -> None:
        self.path = folder / "cards.json"
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self._cards = [
            {
                "uuid": self.uuids[index],
                "bus": f"00000000:{index + 1:02X}:00.0",
                "name": "Synthetic GPU",
                "capability": [8, 9],
                "memory_total": memory,
                "memory_used": 0,
                "utilization": 0,  # percent
                "temperature": 40,
                "milliwatts": 50_000,
                "milliwatts_limit": 450_000,
                "throttle_reasons": 0x1,
                "ecc_errors": 0,
                "mig": None,  # or a list of {"uuid", "name", "memory_total", "memory_used"}
                "lost": False,
                "errors": {},  # such as {"nvmlDeviceGetName": "NotSupported"}
            }
            for index in range(count)
        ]
        self._machine = {"driver": "999.0", "hang": False, "error": None, "cards": list(self._cards)}
        self._save()

    @property
    def env(self) -> dict[str, str]:
        paths = [str(FAKE_NVML), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths), "FAKE_NVML_CARDS": str(self.path)}

    def set(self, index: int, **values: Any) -> None:
        """Change any of a card's keys. None makes that reading unsupported."""
        assert values.keys() <= self._cards[index].keys()
        self._cards[index].update(values)
        self._save()

    def fill(self, index: int, free: int = 0) -> None:
        self.set(index, memory_used=self._cards[index]["memory_total"] - free, utilization=100)

    def empty(self, index: int) -> None:
        self.set(index, memory_used=0, utilization=0)

    def heat(self, index: int, celsius: int = 95) -> None:
        self.set(index, temperature=celsius, throttle_reasons=0x40)

    def lose(self, index: int) -> None:
        """It is still counted, but every call about it fails."""
        self.set(index, lost=True)

    def remove(self, index: int) -> None:
        """It is no longer counted, and later cards move down one."""
        self._machine["cards"].remove(self._cards[index])
        self._save()

    def hang(self, hanging: bool = True) -> None:
        """Every call blocks until `hang(False)`."""
        self._machine["hang"] = hanging
        self._save()

    def fail(self, error: str | None = "Unknown") -> None:
        """Every call raises this NVML error until `fail(None)`."""
        self._machine["error"] = error
        self._save()

    def _save(self) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self._machine))
        draft.replace(self.path)
