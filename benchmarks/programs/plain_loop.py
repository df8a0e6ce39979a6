"""A run file's handler in a plain loop: no servers, no fsync, largest input first."""

import sys
from pathlib import Path

from shardfleet import Run, Shard
from shardfleet.handler import loader
from shardfleet.spec.shard import ShardListener
from shardfleet.usercode.handler import Handler
from shardfleet.usercode.setup import setup_of


def main(run_file: Path, inputs: Path, outputs: Path) -> None:
    run = Run.load(run_file)
    handler = Handler(loader.check(setup_of(run)))
    outputs.mkdir()
    for path in sorted(inputs.iterdir(), key=lambda path: (-path.stat().st_size, path.name)):
        shard = Shard(
            id=path.name,
            inputs=[str(path)],
            output=f"{outputs}/{path.stem}{run.suffix}",
            scratch=f"{outputs}/_scratch",
            fields={},
            listener=ShardListener(),
        )
        handler(shard)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
