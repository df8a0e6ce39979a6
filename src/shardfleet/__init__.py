"""Run one Python function over thousands of shards on shared, rented or unreliable GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardfleet.api.frames import apply
    from shardfleet.api.python import execute, plan, publish, status
    from shardfleet.spec.errors import PermanentError, RetryLater, ShardfleetError
    from shardfleet.spec.run import Run
    from shardfleet.spec.shard import Shard

__all__ = [
    "PermanentError",
    "RetryLater",
    "Run",
    "Shard",
    "ShardfleetError",
    "apply",
    "execute",
    "plan",
    "publish",
    "status",
]

# Loaded on first use, so that a handler which imports `Shard` does not pay for pika, redis and pydantic.
_HOMES = {
    "PermanentError": "spec.errors",
    "RetryLater": "spec.errors",
    "Run": "spec.run",
    "Shard": "spec.shard",
    "ShardfleetError": "spec.errors",
    "apply": "api.frames",
    "execute": "api.python",
    "plan": "api.python",
    "publish": "api.python",
    "status": "api.python",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardfleet' has no attribute {name!r}")
        return getattr(import_module(f"shardfleet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
