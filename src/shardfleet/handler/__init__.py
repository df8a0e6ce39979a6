"""The process that calls the user's code. It imports little, so that it starts fast and clashes with nothing.

__main__        the process: load once, then serve
call            one call, with its reports and its result
folder          what an output folder may hold
foreground      one call in the present process, for `try` and tests
link            this end of the connection to the consumer
loader          builds a shard handler, a row handler or a command
output          checks that what a call wrote is whole
server          runs calls on the main thread, on several, or as tasks
shard_handler   a handler of whole shards, within the quota
strays          removes files that a call left beside its output
wire            the messages between a consumer and this process
"""
