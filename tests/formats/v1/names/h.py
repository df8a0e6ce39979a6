def f(shard):
    shard.output.write_text(shard.id)
