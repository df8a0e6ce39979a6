"""The user's own code: finding, checking, hashing and starting it.

cell_hash       the hash of a notebook's handler
command         a program in place of a handler
definitions     whether a definition acts though nothing names it
handler         a handler that has been imported or built
imports         from a handler's name to its function or class
modules         finds the user's own modules
notebook        saves a cell's handler for other processes
old_hashes      the hashes of code in formats 1 and 2
placeholders    fills in a command's words
printing        which call is printing
project         a run's code and named files, as they lie on this host
reachable       which functions and classes a handler can reach
setup           all that it takes to build a handler
sidecar         a server beside the handler
signatures      checks a handler against the run's params
syntax          hashes Python by its syntax tree
torch_threads   gives our threads torch's modes
tracebacks      what an exception from the user's code means
watcher         notices which files a handler loads and reads
"""
