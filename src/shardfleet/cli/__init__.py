"""The `shardfleet` command: parsing arguments, and printing results.

app           the entry point, and how errors become exit statuses
commands      one function for each command
flags         run-file keys as flags, and the RUN argument
fleet_text    a fleet in words
invocation    repeats the user's own words in a suggested command
key_help      a line of help for each key
signals       makes SIGTERM unwind a command as Ctrl-C does
starters      the files that `init` writes
status_text   a run's status in words
terminal      logs to stderr, and results to stdout
"""
