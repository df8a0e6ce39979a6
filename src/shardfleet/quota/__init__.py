"""Holding a handler's calls to `[quota]`, and to what a server will take. It runs in the handler process.

handler_quota   one process's gate, and the way of a handler's calls through it
tab             one row's or shard's calls, as their caller sees them
gate            the thread that lets calls begin
window          how many calls may be in flight, by a server's refusals
budget          what a process has spent, and how much it must set aside
books           where processes share their spending and their rates
"""
