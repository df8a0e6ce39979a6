"""What every system is told about the job."""

import json
from dataclasses import asdict, dataclass

from typing_extensions import Self


@dataclass(frozen=True)
class Job:
    workload: str  # "images", "audio" or "documents"
    files: list[str]
    output: str  # the folder for Parquet files
    calls: str  # the file in which the model logs its calls
    batch_size: int
    model: str = ""  # a timm name; without one, the stand-in card
    load_seconds: float = 0
    item_seconds: float = 0

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**json.loads(text))
