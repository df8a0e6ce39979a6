"""Calling a model server that speaks OpenAI's protocol. It needs the `llm` extra.

prompter    the row handler that `[llm]` stands for
messages    from a row to the messages of its request
answers     from a reply to a row's columns, or to what is wrong with it
client      sends requests, within the quota, and keeps the bill
costs       what a request may cost, and what its reply did
refusals    what a server's error means
"""
