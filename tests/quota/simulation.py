"""Processes that call one server through their windows, on a simulated clock."""

import heapq
import math
import random

from shardfleet.quota.window import Window


class AtOnce:
    """A server's limit on the calls that it has in hand."""

    def __init__(self, most, seconds):
        self.most, self.seconds = most, seconds
        self.ends = []

    def wait_for(self, _, now):
        self.ends = [end for end in self.ends if end > now]
        return self.seconds if len(self.ends) >= self.most else 0

    def take(self, _, now):
        """`play` adds its end."""


def play(limit, latency, seconds, processes=4):
    """Returns the share of the limit that was used, and the share of calls that were refused."""
    chance = random.Random(0)
    windows = [Window(256, starts_slowly=True) for _ in range(processes)]
    replies = []  # when, the process, when it began, and the wait that it asks for
    answered = refused = 0
    tick = min(latency / 20, 0.02)
    for step in range(int(seconds / tick)):
        now = step * tick
        while replies and replies[0][0] <= now:
            _, number, began, wait = heapq.heappop(replies)
            windows[number].ended()
            if wait:
                windows[number].refused(began, now, math.ceil(wait))
            else:
                windows[number].succeeded(began, now)
        for number in chance.sample(range(processes), processes):
            while windows[number].room(now):
                windows[number].began(now)
                if wait := limit.wait_for(1, now):
                    refused += 1
                else:
                    answered += 1
                    limit.take(1, now)
                takes = 0.005 if wait else latency * chance.uniform(0.7, 1.3)
                if not wait and isinstance(limit, AtOnce):
                    limit.ends.append(now + takes)
                heapq.heappush(replies, (now + takes, number, now, wait))
    return answered / (limit.most * seconds / limit.seconds), refused / (answered + refused)
