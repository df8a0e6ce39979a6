"""How long a consumer and its handler may take to stop."""

from shardfleet.spec.run import Run


def close_patience(grace: float) -> float:
    """How long an idle handler process has to close and exit."""
    return max(grace, 2.0)


_EXIT_PATIENCE = 10.0  # past the grace period, for a consumer to commit and say goodbye


def exit_patience(run: Run) -> float:
    """How long a consumer may take after SIGTERM: for its shards, then for the handler's `close()`."""
    grace = max(one.grace for one in run.served_runs)
    return grace + close_patience(grace) + _EXIT_PATIENCE
