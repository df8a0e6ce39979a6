"""A consumer's I/O. Each part carries out an instruction and answers with an event; none changes the state.

code_gate         holds handler processes to the published code
commits           makes outputs and checkpoints durable
context           the run's stores, and a thread for each lane of work
diagnosis         gathers the evidence on a failure
failure_log       logs each kind of failure once
fetcher           decodes deliveries, and skips what is done
gpu_claims        claims cards, and reads them
handler_process   starts the handler process, and talks to it
handler_start     starts a handler process
input_files       gets a shard's inputs as local files
leases            asks the ledger whether a shard may start here
log_tail          keeps the last output
outage_check      tells a missing input from an outage
redraws           keeps progress bars from flooding the log
settlement        ends leases, and acks deliveries
upkeep            heartbeats, disk checks and reconciles
"""
