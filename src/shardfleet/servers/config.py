"""The text of RabbitMQ's and Redis's configuration. Passwords appear in it only as hashes."""

import base64
import hashlib
import json
import secrets
from dataclasses import dataclass, field
from pathlib import PurePath

OWNER = "shardfleet"
CONSUMER = "consumer"
CA_FILE = "ca.pem"
CERTIFICATE_FILE = "server.pem"
KEY_FILE = "server.key"

RABBIT_SETTINGS = """\
disk_free_limit.absolute = 50MB
raft.wal_max_size_bytes = 64000000
tcp_listen_options.backlog = 4096
log.console = true
log.console.level = warning
log.console.use_colors = off
log.file = false
"""

# Redis stops at its next tick, so `hz` shortens the end of each run.
REDIS_SETTINGS = """\
appendonly yes
appendfsync everysec
aof-load-truncated yes
save ""
maxmemory-policy noeviction
maxclients 10000
tcp-keepalive 60
hz 25
"""

_QUEUES = r"^shardfleet\."
_QUEUES_AND_DEFAULT_EXCHANGE = r"^(shardfleet\.|amq\.default$)"
_CONSUMER_REDIS_RULES = (
    "~shardfleet:* resetchannels &shardfleet:* +@all -@admin -@dangerous +info"
    " -script|flush -script|kill -script|debug -function"
)


def new_password() -> str:
    return secrets.token_hex(24)


@dataclass(frozen=True)
class Passwords:
    """One server's two accounts: the owner may do anything, a consumer only what consuming takes."""

    owner: str = field(default_factory=new_password, repr=False)
    consumer: str = field(default_factory=new_password, repr=False)


@dataclass(frozen=True)
class PlainListener:
    address: str
    port: int


@dataclass(frozen=True)
class TlsListener(PlainListener):
    certificates: PurePath  # the folder that holds CA_FILE, CERTIFICATE_FILE and KEY_FILE
    mutual: bool = False  # clients need a certificate too


def rabbit_conf(plain: PlainListener, definitions: PurePath, tls: TlsListener | None = None) -> str:
    lines = [
        f"listeners.tcp.1 = {plain.address}:{plain.port}",
        "definitions.import_backend = local_filesystem",
        f"definitions.local.path = {definitions}",
    ]
    if tls:
        lines += [
            f"listeners.ssl.1 = {tls.address}:{tls.port}",
            f"ssl_options.cacertfile = {tls.certificates / CA_FILE}",
            f"ssl_options.certfile = {tls.certificates / CERTIFICATE_FILE}",
            f"ssl_options.keyfile = {tls.certificates / KEY_FILE}",
            f"ssl_options.verify = {'verify_peer' if tls.mutual else 'verify_none'}",
            f"ssl_options.fail_if_no_peer_cert = {'true' if tls.mutual else 'false'}",
        ]
    return RABBIT_SETTINGS + "\n".join(lines) + "\n"


def rabbit_definitions(passwords: Passwords) -> str:
    """The accounts, which RabbitMQ imports at each boot in place of creating `guest`."""
    users = [
        {"name": OWNER, "password_hash": _rabbit_hash(passwords.owner), "tags": ["administrator"]},
        {"name": CONSUMER, "password_hash": _rabbit_hash(passwords.consumer), "tags": []},
    ]
    permissions = [
        {"user": OWNER, "configure": ".*", "write": ".*", "read": ".*"},
        {"user": CONSUMER, "configure": _QUEUES, "write": _QUEUES_AND_DEFAULT_EXCHANGE, "read": _QUEUES},
    ]
    definitions = {
        "vhosts": [{"name": "/"}],
        "users": [user | {"hashing_algorithm": "rabbit_password_hashing_sha256"} for user in users],
        "permissions": [permission | {"vhost": "/"} for permission in permissions],
    }
    return json.dumps(definitions, indent=2)


def redis_conf(listener: PlainListener, passwords: Passwords) -> str:
    """Return Redis's configuration. It has no TLS, which `tls_proxy` provides."""
    lines = [
        f"bind {listener.address}",
        f"port {listener.port}",
        f"user default on #{_redis_hash(passwords.owner)} ~* &* +@all",
        f"user {CONSUMER} on #{_redis_hash(passwords.consumer)} {_CONSUMER_REDIS_RULES}",
    ]
    return REDIS_SETTINGS + "\n".join(lines) + "\n"


def _rabbit_hash(password: str) -> str:
    salt = secrets.token_bytes(4)
    return base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest()).decode()


def _redis_hash(password: str) -> str:
    return hashlib.sha256(password.encode()).hexdigest()
