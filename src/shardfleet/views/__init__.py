"""Looking at a run without changing it.

caveats         counts how an output differs from a fresh run's
failures        lists failed shards and rows
http            a small HTTP server for the page and the metrics
logs            the last output of a shard or a consumer
metrics         Prometheus metrics
notebook        a progress bar in a cell
notifications   a message when a run ends
overview        gathers all that the page shows
page            the web page
pipeline        a pipeline's status, from those of its steps
plan_text       a plan in words
pool            why a pool's runs wait, and how many consumers they want
preview         the first rows of an output
progress        a progress bar on a terminal
progress_bars   the bars on a terminal
run_list        several runs in a line each
status          a run's status, from its ledger or its output
summary         that status in words, for every view
"""
