"""The `[fleet]` table of a run file."""

import json
import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from shardfleet.spec.key_table import Duration, KeyTable, Size, Whole, written_as
from shardfleet.text.locations import INPUT_AWS

ProviderName = Literal["local", "docker", "vast", "runpod"]
Dollars = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]

PAID_PROVIDERS = ("vast", "runpod")
PROVIDER_KEYS = ("VAST_API_KEY", "RUNPOD_API_KEY")
MAX_MACHINES = 2000
_USUAL_CUDA = "13.0"  # what PyPI's torch is built for
_CUDA_IN_IMAGE = re.compile(r"cuda[-_:]?(1\d)\.(\d+)|(?<![a-z])cu(1\d)(\d)\d?(?!\d)", re.IGNORECASE)
_AMD = re.compile(r"\b(amd|radeon|instinct|mi ?\d\d+|rx ?\d+)", re.IGNORECASE)


class FleetKeys(KeyTable):
    provider: ProviderName
    image: str | None = Field(default=None, max_length=1024)
    python: str = Field(default="python3", min_length=1, max_length=256)  # in the image, with shardfleet
    gpu_types: list[str] = Field(default=[])
    gpus_per_machine: Whole = Field(default=1, ge=1, le=16)
    min_cuda: Annotated[str | None, written_as("string", "number")] = None
    ramp: list[Whole] = Field(default=[1], min_length=1)
    max_price: Dollars | None = None
    max_spend: Dollars | None = None
    env: list[str] = Field(default=[], max_length=32)
    disk: Size = 40 * 10**9
    boot_timeout: Duration = Field(default=1200.0, gt=0)
    orphan_timeout: Duration = Field(default=900.0, gt=0)
    max_code_size: Size = Field(default=20 * 1024**2, ge=1)
    filter: dict[str, Any] = Field(default={})
    network: str | None = None
    volumes: list[str] = Field(default=[])

    @property
    def paid(self) -> bool:
        return self.provider in PAID_PROVIDERS

    @property
    def wants_amd(self) -> bool:
        named = [self.gpu_types, self.filter.get("gpu_arch"), self.filter.get("manufacturer")]
        return bool(_AMD.search(str(named).replace("_", " ")))

    @property
    def cuda_floor(self) -> str | None:
        """The oldest CUDA that a host's driver may support: as set, else as the image's name says."""
        if self.min_cuda:
            return None if self.min_cuda == "any" else self.min_cuda
        if self.wants_amd:
            return None
        named = _CUDA_IN_IMAGE.search(self.image or "")
        if named is None:
            return _USUAL_CUDA
        return ".".join(part for part in named.groups() if part)

    @field_validator("min_cuda", mode="before")
    @classmethod
    def _names_a_version(cls, version: object) -> str | None:
        if version is None:
            return None
        text = str(version).strip().lower()
        if text == "any":
            return text
        match = re.fullmatch(r"(\d\d)(\.\d\d?)?(\.\d+)?", text)
        if match is None:
            raise ValueError('write a version of CUDA, such as "12.4", or "any"')
        return match[1] + (match[2] or ".0")

    @field_validator("image")
    @classmethod
    def _names_an_image(cls, image: str | None) -> str | None:
        if image is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*", image):
            raise ValueError(f'{image!r:.80} should look like "example/encoder:3"')
        return image

    @field_validator("ramp")
    @classmethod
    def _rises(cls, ramp: list[int]) -> list[int]:
        if ramp[0] < 1 or ramp[-1] > MAX_MACHINES or any(low >= high for low, high in pairwise(ramp)):
            raise ValueError(f"write rising machine counts from 1 to {MAX_MACHINES}, such as [1, 5, 25]")
        return ramp

    @field_validator("env", mode="before")
    @classmethod
    def _is_a_list(cls, names: object) -> object:
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(
                'write a list of names, such as ["HF_TOKEN"], and export the values in your shell'
            )
        return names

    @field_validator("env")
    @classmethod
    def _names_only(cls, names: list[str]) -> list[str]:
        for position, name in enumerate(names, 1):
            # The entry is not quoted back: the usual slip is to write a secret there.
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", name):
                raise ValueError(f"entry {position} is not a variable's name; export the value in your shell")
            if name in PROVIDER_KEYS:
                raise ValueError(f"{name} controls your whole account and never goes to a machine; remove it")
            if name.startswith("SHARDFLEET_") and not name.startswith(("SHARDFLEET_SCRATCH", INPUT_AWS)):
                raise ValueError(f"shardfleet sets its own variables on each machine; remove {name}")
        return list(dict.fromkeys(names))

    @field_validator("disk")
    @classmethod
    def _holds_an_image(cls, disk: int) -> int:
        if disk < 8 * 10**9:
            raise ValueError('the least is "8GB", and a bare number means bytes')
        return disk

    @field_validator("filter")
    @classmethod
    def _plain_data(cls, table: dict[str, Any]) -> Any:
        try:
            return json.loads(json.dumps(table, allow_nan=False))
        except (TypeError, ValueError):
            raise ValueError("only text, finite numbers, booleans, lists and tables fit") from None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.image is None and self.provider != "local":
            raise ValueError(f"the {self.provider} provider needs an `image` that has shardfleet installed")
        if (self.network or self.volumes) and self.provider != "docker":
            raise ValueError('`network` and `volumes` work only with provider = "docker"')
        return self
