"""A line of help for each key of a run file, with the shape of its flag."""

from typing import NamedTuple

KEYS = {
    "handler": ("FILE:NAME", "The function or class, such as embed.py:Embed."),
    "command": ("TEXT", "A program in place of a handler, such as 'cp {input} {output}'."),
    "each": ("WHAT", "What one call takes: a shard (the default), a row, or a batch of rows."),
    "input": ("GLOB", "A glob, folder or URL, with braces if you like. Quote it. Repeatable."),
    "manifest": ("FILE", "A CSV, TSV, JSON Lines, Parquet or plain list of shards."),
    "num_shards": ("N", "This many shards, with no input files."),
    "output": ("FOLDER", "A folder or s3:// prefix."),
    "suffix": (".EXT", "The outputs' suffix. Default: the input's own."),
    "writes": ("WHAT", "What a shard makes: a file (the default), a folder, or a command's stdout."),
    "data_dir": ("NAME", "A folder inside the output for the outputs. Default for rows: data."),
    "name": ("TEXT", "For people and metric labels."),
    "pool": ("NAME", "A standing pool, whose hosts do the work."),
    "priority": ("N", "In the pool; a higher one goes first. Default: 0."),
    "consumers": ("N", "Consumers on this machine. Default: one per GPU, else 1."),
    "concurrency": ("N", "Calls at once in each consumer, with one copy of the model. Default: 1."),
    "files_per_shard": ("N", "Group small files. `all` makes one shard, to merge them."),
    "split": ("SIZE", "Cut line-based files into pieces of about this size."),
    "orphans": ("WHAT", "keep or delete outputs whose inputs are gone. Default: ask."),
    "max_failed": ("N", "Shards that may fail, as 10 or 1%. Past it, the run stops."),
    "max_attempts": ("N", "Tries per shard. Default: 3."),
    "retry_delay": ("TIME", "Before the second try; it doubles. Default: 5s."),
    "stale_after": ("TIME", "Silence after which a consumer is stale. Default: 30s."),
    "stall_timeout": ("TIME", "Longest gap between progress reports. Default: 10m."),
    "shard_timeout": ("TIME", "Wall clock per attempt."),
    "load_timeout": ("TIME", "For building the handler."),
    "grace": ("TIME", "Time to finish after SIGTERM, and for close(). Default: 8s."),
    "oom_patience": ("TIME", "Wait per shard for a shared GPU. Default: 3h."),
    "outage_patience": ("TIME", "Wait for a server or a disk to come back. Default: 1h."),
    "max_memory": ("SIZE", "Replace a handler process that has grown past this."),
    "recipe_version": ("TEXT", "Part of the recipe: change it, and every output is out of date."),
}


class RepeatedFlag(NamedTuple):
    flags: list[str]
    shape: str
    text: str


REPEATED = {
    "params": RepeatedFlag(["--param", "--params"], "NAME=VALUE", "An argument that decides the result."),
    "tuning": RepeatedFlag(["--tuning"], "NAME=VALUE", "An argument that may change between resumes."),
    "requires": RepeatedFlag(["--requires"], "NAME=VALUE", "gpus=N or free_vram=SIZE."),
    "checks": RepeatedFlag(
        ["--check", "--checks"], "EXPR=LOW,HIGH", "Bounds on a count or a ratio of counts."
    ),
    "rows": RepeatedFlag(
        ["--rows"], "NAME=VALUE", "For a row handler, such as batch_size=64 or keep=id,url."
    ),
    "table": RepeatedFlag(
        ["--table"], "NAME=VALUE", "How to read a table, such as 'file={url}' or delimiter=';'."
    ),
    "fetch": RepeatedFlag(["--fetch"], "NAME=VALUE", "For downloads, such as parallel=32."),
    "sidecar": RepeatedFlag(
        ["--sidecar"], "NAME=VALUE", "command=TEXT or ready=PATH, for a server beside the handler."
    ),
    "llm": RepeatedFlag(
        ["--llm"], "NAME=VALUE", "A prompt in place of a handler: url, model, prompt and so on."
    ),
    "quota": RepeatedFlag(["--quota"], "NAME=VALUE", "A rate or a cap, such as calls=600/min or dollars=25."),
    "fleet": RepeatedFlag(["--fleet"], "NAME=VALUE", "A key of the fleet table."),
    "dependencies": RepeatedFlag(
        ["--dependencies"], "REQUIREMENT", "What a pool installs, such as 'numpy>=2'."
    ),
    "after": RepeatedFlag(["--after"], "RUN", "A run file that must be complete first."),
}
