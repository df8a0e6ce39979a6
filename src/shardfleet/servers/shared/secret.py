"""The secret that a user's hosts have in common, and all that is derived from it."""

import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from shardfleet.output.host_record import HostRecord
from shardfleet.servers.config import Passwords
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import UsageError


class Secret:
    def __init__(self, text: str) -> None:
        # Slow on purpose: records are public, and would let anyone test guesses.
        self._key = hashlib.scrypt(os.fsencode(text), salt=b"shardfleet", n=2**14, r=8, p=1)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._key, purpose.encode(), "sha256")

    @property
    def fingerprint(self) -> str:
        return self.derive("fingerprint").hex()[:12]

    @property
    def token(self) -> str:
        """The token of a shared run's page and metrics. It is the same on every host, so it survives a move."""
        return self.derive("token").hex()[:32]

    def passwords(self, server: str) -> Passwords:
        return Passwords(self.derive(f"{server} owner").hex(), self.derive(f"{server} consumer").hex())

    def signature_of(self, record: HostRecord) -> str:
        return hmac.digest(self.derive("records"), record.signed_text, "sha256").hex()

    def has_signed(self, record: HostRecord) -> bool:
        return hmac.compare_digest(record.signature.encode(), self.signature_of(record).encode())


def secret_file() -> Path:
    return platformdirs.user_config_path("shardfleet") / "secret"


def load_secret(*, create: bool) -> Secret | None:
    if text := load_settings().secret:
        return Secret(text)
    file = secret_file()
    try:
        if create and not file.exists():
            _create(file)
        text = file.read_text(errors="replace").strip() if file.exists() else None
    except OSError as error:
        raise UsageError(
            f"Cannot use the key in {file}: {error.strerror}.",
            "Set SHARDFLEET_SECRET, the same on every host.",
        ) from None
    if text == "":
        raise UsageError(f"{file} is empty.", "Delete it, and a new key is made.")
    return Secret(text) if text else None


def _create(file: Path) -> None:
    """Create the secret's file atomically and only once, though every node may try at the same moment."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, suppress(FileExistsError):
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, file)
