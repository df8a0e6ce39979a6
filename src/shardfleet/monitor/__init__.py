"""The monitor: it frees the shards of stale consumers, and has them restarted.

containers   restarts the container of a silent supervisor
monitor      the passes over every open run
staleness    decides what to do about a silent consumer
"""
