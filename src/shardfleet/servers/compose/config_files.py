"""The configuration that the stack's RabbitMQ and Redis containers mount."""

import hashlib
import time
from pathlib import Path, PurePosixPath

from shardfleet.host.files import write_private
from shardfleet.host.ports import LOOPBACK
from shardfleet.servers import config
from shardfleet.servers.certificates import issue_certificates
from shardfleet.servers.compose.stack import GENERATED, Stack
from shardfleet.servers.config import CA_FILE, CERTIFICATE_FILE, KEY_FILE, PlainListener, TlsListener

_MOUNT = PurePosixPath("/etc/shardfleet")
_CONTAINER_WIDE = "0.0.0.0"  # what the host exposes is decided by Compose's `ports`
_RENEW_AFTER = 365 * 86400


def write_server_files(stack: Stack) -> str:
    """Write the servers' files, and return a digest that changes whenever they must restart to read them."""
    generated = stack.folder / GENERATED
    # The servers run under ids of their own, so their files are readable by all, inside a private folder.
    generated.mkdir(mode=0o700, exist_ok=True)
    generated.chmod(0o700)
    (generated / ".gitignore").write_text("*\n")
    tls = _tls_files(stack, stack.public_host) if stack.public_host else {}
    files = {"rabbitmq.conf": _rabbit_conf(stack), "redis.conf": _redis_conf(stack), **tls}
    digest = hashlib.sha256(repr((files, stack.rabbit.owner, stack.rabbit.consumer)).encode()).hexdigest()
    files["definitions.json"] = config.rabbit_definitions(stack.rabbit)  # salted, so never the same twice
    mounted = generated / "servers"
    mounted.mkdir(exist_ok=True)
    mounted.chmod(0o755)
    for name, text in files.items():
        write_private(mounted / name, text)
        (mounted / name).chmod(0o644)
    return digest[:16]


def _operators_settings(stack: Stack, name: str) -> str:
    return (stack.folder / "broker_setup" / name).read_text(encoding="utf-8-sig") + "\n"


def _rabbit_conf(stack: Stack) -> str:
    tls = TlsListener(_CONTAINER_WIDE, 5671, _MOUNT) if stack.public_host else None
    whole = config.rabbit_conf(PlainListener(_CONTAINER_WIDE, 5672), _MOUNT / "definitions.json", tls)
    return _operators_settings(stack, "rabbitmq.conf") + whole.removeprefix(config.RABBIT_SETTINGS)


def _redis_conf(stack: Stack) -> str:
    whole = config.redis_conf(PlainListener(_CONTAINER_WIDE, 6379), stack.redis)
    return _operators_settings(stack, "redis.conf") + whole.removeprefix(config.REDIS_SETTINGS)


def _tls_files(stack: Stack, host: str) -> dict[str, str]:
    names = (CA_FILE, CERTIFICATE_FILE, KEY_FILE)
    issued_for = stack.authority / "issued-for"
    if not (all((stack.authority / name).exists() for name in names) and _is_current(issued_for, host)):
        issue_certificates(stack.authority, [host, "localhost", LOOPBACK])
        issued_for.write_text(host)
    return {name: (stack.authority / name).read_text() for name in names}


def _is_current(issued_for: Path, host: str) -> bool:
    if not issued_for.exists():
        return False
    return issued_for.read_text() == host and time.time() - issued_for.stat().st_mtime < _RENEW_AFTER
