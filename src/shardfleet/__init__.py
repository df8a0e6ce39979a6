"""Run one Python function over thousands of shards on shared, rented or unreliable GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardfleet.cli.python import execute
    from shardfleet.model.errors import PermanentError, ShardfleetError
    from shardfleet.model.run import Run
    from shardfleet.model.shard import Shard
    from shardfleet.runs.inspection import status
    from shardfleet.runs.publishing import publish

__all__ = ["PermanentError", "Run", "Shard", "ShardfleetError", "execute", "publish", "status"]

# Loaded on first use, so that a handler which imports `Shard` does not pay for pika, redis and pydantic.
_HOMES = {
    "PermanentError": "model.errors",
    "Run": "model.run",
    "Shard": "model.shard",
    "ShardfleetError": "model.errors",
    "execute": "cli.python",
    "publish": "runs.publishing",
    "status": "runs.inspection",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardfleet' has no attribute {name!r}")
        return getattr(import_module(f"shardfleet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
