"""A manifest's rows as shards.

advice    suggests the [table] keys that a manifest lacks
file      opens a manifest, whatever its format
formats   tidies its rows
shards    checks each row, and makes its shard
"""
