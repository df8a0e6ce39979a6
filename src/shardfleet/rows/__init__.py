"""The row pipeline, which runs a row or batch handler over a shard's rows and writes the results.

pipeline          starts the stages, and presents them as a shard handler
options           how one pipeline is set up
items             rows, items and batches, as they move through
flow              hands work from thread to thread, under one lock
backlog           rows that wait to be fetched or prepared
batcher           groups items into batches, and halves those that fail
pace              limits on memory, batch size and working ahead
stages            the threads that read, fetch and prepare
named_files       fetches the file that a row names
user_code         the handler's `prepare` and `size`
worker            runs `prepare` in another process
copies            copies rows, so that user code may change them
caller            calls the handler with each batch
call_cost         what a call has cost, for the quota
results           turns what a call returned into columns
outcomes          each row's results or fault, until they are written
faults            failed rows, and who is to blame
writer            writes a shard's finished rows, and saves checkpoints
encoder           turns finished rows into an Arrow table
spool             the file of finished rows, which is also the checkpoint
committed_types   chooses a part's column types
reuse             the old results that a shard takes in place of calls
"""
