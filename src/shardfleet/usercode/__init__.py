"""The user's own code: finding, checking, hashing and starting it.

code_hash       which code a handler is made of, and its hash
command         a program in place of a handler
handler         a handler that has been imported or built
imports         from a handler's name to its function or class
notebook        saves a cell's handler for other processes
placeholders    fills in a command's words
printing        which call is printing
setup           all that it takes to build a handler
sidecar         a server beside the handler
signatures      checks a handler against the run's params
torch_threads   gives our threads torch's modes
tracebacks      what an exception from the user's code means
"""
