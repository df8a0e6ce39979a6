"""A run's code and keys, frozen in its output for hosts that have neither: those of a pool, and rented machines.

archive      packs, stores and unpacks a snapshot
data_files   tells data that only lies beside the code from data that it reads
files        chooses the files that go into one
"""
