"""A consumer takes shards from delivery to ack. A supervisor keeps a machine's consumers alive.

__main__        the consumer process
allocation      how many consumers a machine gets, and their cards
handler_check   imports a handler in a process of its own, to check it
io              does what the state machine asks
lender          lends this host to several runs at once
lending         decides which card serves which run
loop            the one thread that joins the state machine to its I/O
machine         the state machine, which decides and does no I/O
spec            what a supervisor tells each consumer
starter         starts consumer processes, some ahead of need
supervisor      starts consumers, and replaces those that end
"""
