import os

from shardfleet import PermanentError


def f(shard):
    if shard.id == "bad" and not os.environ.get("MENDED"):
        raise PermanentError("corrupt")
    (shard.output / "text").write_text(shard.id)
    shard.count(rows=1)
