"""What a run is, and the values that every package shares. Nothing here talks to a server or a store.

answer_schema     the JSON Schema of [llm]
backoff           delays between tries
blame_rule        when a failure is an item's own
busy              how a handler's time is spent
checks            [checks]
code              what a handler is made of, by content
compat            what Python 3.10 lacks
errors            the errors that users meet, with their exit statuses
failure           what went wrong with a shard
fleet_keys        [fleet]
fleet_report      what a fleet reports
forecast          what `plan` says
gpu               one reading of a card
grace             how long a consumer may take to stop
iterables         samples and batches of a stream
key_table         what a run file's tables are built from
limits            what finished shards are held to
llm_keys          [llm]
pool              tickets, and how a run stands in its pool
prompt_template   the templates of [llm], and the columns that they use
published         what a publish saw of the inputs
python_terms      rewords a message for a Python caller
quota_keys        [quota]
receipt           how one output was made
row_keys          [rows], [table] and [fetch]
run               Run, with all its keys; begin reading here
run_file          reads a run file, and explains its faults
run_values        values that people write in several ways
shard             Shard, which a handler is given
shard_spec        a shard as it is listed and queued
status            a run at one moment
steps             [steps]: their order, and the keys of each
timeline          what each consumer did over time
"""
