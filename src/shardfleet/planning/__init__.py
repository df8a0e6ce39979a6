"""Deciding what a run needs, changing its records, and making the servers agree with them.

changes        changes to a run's records, under its lock
choices        what the user has decided about finished work
identity       which run a folder stands for, if it was copied
names          checks the names that outputs would take
plan           compares today's inputs with the stored shards
recipe         compares a run's keys with the stored ones
reconcile      queues what is missing, and finalises a complete run
reconciler     decides when to reconcile
stores         a run's output, ledger and broker, and its lock
tally          counts shards by how they ended
verification   checks outputs against their receipts
"""
