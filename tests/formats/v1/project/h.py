import os


def f(shard):
    index = shard.fields["index"]
    if shard.checkpoint is None:
        shard.count(rows=1)
        (shard.scratch / "state").write_text("half")
        shard.save_checkpoint(shard.scratch / "state")
    if index == 1 and not os.environ.get("MENDED"):
        return
    shard.output.write_text(f"{shard.id} {'resumed' if shard.checkpoint else 'whole'}")
