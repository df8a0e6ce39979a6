"""What is known about one GPU. A reading that could not be taken is None."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Gpu(BaseModel):
    model_config = ConfigDict(frozen=True)

    uuid: str
    index: int
    vendor: Literal["nvidia", "amd"]
    up: bool = True
    name: str | None = None
    driver: str | None = None
    compute_capability: str | None = None
    utilization: float | None = None  # 0 to 1
    memory_total: int | None = None  # bytes
    memory_used: int | None = None
    temperature: float | None = None  # Celsius
    power: float | None = None  # watts
    power_limit: float | None = None
    throttled: bool | None = None
    ecc_errors: int | None = None  # uncorrected

    @property
    def memory_free(self) -> int | None:
        if self.memory_total is None or self.memory_used is None:
            return None
        return self.memory_total - self.memory_used
