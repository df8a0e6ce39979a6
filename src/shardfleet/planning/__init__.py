"""Deciding what a run needs, changing its records, and making the servers agree with them.

apply          carries out a plan
changes        changes that need no plan
choices        what the user has decided about finished work
code_check     compares today's code with the stored versions
finished       what the output holds, by its receipts
follow         lists a step's shards as the step before commits its parts
forecast       a plan as the user sees it, with its price
identity       which run a folder stands for, if it was copied
input_check    compares today's inputs with those of an output
judge          gathers the facts about one shard's output
names          checks the names that outputs would take
plan           what a publish would change; begin reading here
plans          the plans of a pipeline's steps, and a trial's way through them
prompt_price   prices the rows that [llm] has still to do
recipe         compares a run's keys with the stored ones
reconcile      queues what is missing, and finalises a complete run
reconciler     decides when to reconcile
retire         takes outputs out of a run, and loses none
row_join       matches rows by their hashes
row_offers     shares out old rows among shards
row_reuse      which old rows may serve again
run_upkeep     reconciles and follows runs in the background
salvage        finds results that need not be made again
shard_list     shards in a temporary file
stages         refuses inputs from a run that is not whole
staleness      decides whether an output is out of date
stores         a run's output, ledger and broker, and its lock
tally          counts shards by how they ended
task_maker     from decisions to tasks
tasks          what a plan has found
verification   checks outputs against their receipts
"""
