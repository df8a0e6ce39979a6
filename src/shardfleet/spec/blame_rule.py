"""The one rule by which a failure is held against a shard, a row or an input, and not against what served it."""


def is_confirmed(failed_at: float, other_began_at: float) -> bool:
    """Whether another item has succeeded in the same place, having begun only after the failure.

    Until one has, the process, the stage or the store may be broken, and would fail any item. Both times are
    from one monotonic clock.
    """
    return other_began_at > failed_at
