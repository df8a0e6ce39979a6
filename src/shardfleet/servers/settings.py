"""The SHARDFLEET_* environment variables."""

import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from typing_extensions import Self

from shardfleet.host.ports import USUAL_RANGE
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import parse_public_host
from shardfleet.spec.errors import UsageError
from shardfleet.spec.key_table import Duration, Size
from shardfleet.text.files import encoding_of

_PREFIX = "SHARDFLEET_"
_ESCAPE_HINT = "Percent-encode any of , / ? # @ [ ] in a password."
_SHORTEST_SECRET = 16
_LARGEST_CA_FILE = 4 * 1024 * 1024


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, hide_input_in_errors=True, frozen=True
    )

    redis_url: str | None = Field(default=None, repr=False)
    amqp_url: str | None = Field(default=None, repr=False)
    home: Path = Field(default_factory=lambda: platformdirs.user_state_path("shardfleet"))
    scratch: Path | None = None
    ca: str | None = Field(default=None, repr=False)  # PEM text, also when the variable names a file
    connect_timeout: Duration = 30.0
    secret: str | None = Field(default=None, repr=False)
    address: str | None = None  # at which other hosts reach this one
    ports: str | None = None  # the range in which shared servers listen
    pool_disk: Size = 50 * 1024**3  # for the environments of a pool's runs

    @property
    def port_range(self) -> range:
        if not self.ports:
            return USUAL_RANGE
        first, _, last = self.ports.partition("-")
        return range(int(first), int(last) + 1)

    @property
    def urls(self) -> ServerUrls | None:
        """The servers that the environment names, if it names any."""
        if self.amqp_url and self.redis_url:
            return ServerUrls(self.amqp_url, self.redis_url, self.ca, self.connect_timeout)
        return None

    @field_validator("amqp_url")
    @classmethod
    def _check_amqp(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value == info.data.get("redis_url"):  # as `services env` prints them while only Redis is up
            return value
        nodes = [node.strip() for node in (value or "").split(",") if node.strip()]
        for node in nodes:
            _check_url(node, ("amqp", "amqps"), "amqp://user:password@host:5672/%2F")
        return ",".join(nodes) or None

    @field_validator("redis_url")
    @classmethod
    def _check_redis(cls, value: str | None) -> str | None:
        url = (value or "").strip()
        if url and not url.startswith("unix://"):
            _check_url(url, ("redis", "rediss"), "redis://user:password@host:6379/0")
        return url or None

    @field_validator("home", "scratch")
    @classmethod
    def _make_absolute(cls, value: Path | None) -> Path | None:
        return None if value is None else Path(os.path.abspath(os.path.expanduser(value)))

    @field_validator("ca")
    @classmethod
    def _read_ca(cls, value: str | None) -> str | None:
        if not value or not value.strip():
            return None
        # Some ways of setting a variable cannot carry a line break.
        pem = value.replace("\\n", "\n") if "-----BEGIN" in value else _read_ca_file(value.strip())
        pem = pem.encode("ascii", "ignore").decode()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        except (ssl.SSLError, ValueError):
            raise ValueError(
                "it holds no whole certificate. Give the CA's certificate in PEM form, with its line breaks."
            ) from None
        return pem

    @field_validator("connect_timeout")
    @classmethod
    def _check_timeout(cls, value: float) -> float:
        if value <= 0:
            raise ValueError('it must be above zero, such as "30s".')
        return value

    @field_validator("secret")
    @classmethod
    def _check_secret(cls, value: str | None) -> str | None:
        if not value:
            return value
        if len(value.strip()) < _SHORTEST_SECRET:
            raise ValueError(
                f"it needs {_SHORTEST_SECRET} characters or more. Make one with `openssl rand -hex 32`."
            )
        return value.strip()

    @field_validator("address")
    @classmethod
    def _check_address(cls, value: str | None) -> str | None:
        if not value:
            return value
        try:
            return parse_public_host(value)
        except UsageError:
            raise ValueError("give this host's name or IP address, with no scheme or port.") from None

    @field_validator("ports")
    @classmethod
    def _check_ports(cls, value: str | None) -> str | None:
        if not value:
            return None
        if span := re.fullmatch(r"\s*(\d{1,5})\s*[-:]\s*(\d{1,5})\s*", value):
            first, last = span.groups()
            if int(first) >= 1024 and int(first) + 2 <= int(last) <= 65535:
                return f"{first}-{last}"
        raise ValueError("give a range of at least three ports above 1023, such as 20000-20019.")

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if bool(self.amqp_url) != bool(self.redis_url):
            given, missing = ("AMQP", "REDIS") if self.amqp_url else ("REDIS", "AMQP")
            raise ValueError(f"{_PREFIX}{given}_URL is set and {_PREFIX}{missing}_URL is not.")
        return self


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    reason = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        raise UsageError(reason, "Set both to use your own servers, or neither to use the local ones.")
    raise UsageError(f"{_PREFIX}{str(first['loc'][0]).upper()} is not valid: {reason}")


def _check_url(url: str, schemes: tuple[str, str], example: str) -> None:
    """Check a URL's form. No message repeats any of it: in a malformed one, any part may be the password."""
    plain, secure = (f"{scheme}://" for scheme in schemes)
    if not url.startswith((plain, secure)):
        hint = f" {_ESCAPE_HINT}" if "@" in url and "://" not in url else ""
        raise ValueError(f"it must start with {plain} or {secure}, as in {example}.{hint}")
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0 and "@" not in parts.path + parts.fragment
    except ValueError:
        has_address = False
    if not has_address or any(character.isspace() for character in url):
        raise ValueError(f"its host and port cannot be read; write it as {example}. {_ESCAPE_HINT}")


def _read_ca_file(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_LARGEST_CA_FILE)
    except OSError as error:
        raise ValueError(f"it is neither PEM text nor a file that can be read ({error.strerror}).") from None
    return data.decode(encoding_of(data), errors="ignore")
