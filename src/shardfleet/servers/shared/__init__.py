"""How hosts agree, through a record in a run's output, on whose servers the run uses.

access          what the two kinds of access have in common
election        decides who serves, with no I/O
errors          why a command cannot use the servers
host_watch      reads, claims and rewrites the host record
local_access    holds the record for servers on loopback
relay           loopback ports that lead to the serving host
secret          the secret that the hosts have in common
servers         the addresses and accounts of shared servers
serving_host    runs them, on the host that has won
shared_access   feeds the election, and does what it decides
sightings       tells when the serving host has gone silent
"""
