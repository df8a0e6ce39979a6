"""`[checks]`: bounds on a shard's counts, applied before its commit."""

from collections.abc import Mapping


def terms_of(expression: str) -> list[str]:
    terms = [term.strip() for term in expression.split("/")]
    if len(terms) > 2 or not all(terms):
        raise ValueError(f'{expression!r} is neither a count nor a ratio such as "tokens / audio_seconds"')
    return terms


def failed_check(checks: Mapping[str, tuple[float, float]], counts: Mapping[str, float]) -> str | None:
    """What is wrong with the first check that the counts fail."""
    for expression, (low, high) in checks.items():
        terms = terms_of(expression)
        missing = [term for term in terms if term not in counts]
        if missing:
            counted = ", ".join(sorted(counts)) or "nothing"
            return (
                f"Check `{expression}` failed: `{missing[0]}` was never counted (the handler counted {counted}). "
                f"If none is a fair answer, begin the handler with shard.count({missing[0]}=0)"
            )
        value = counts[terms[0]]
        if len(terms) == 2:
            if counts[terms[1]] == 0:
                return f"Check `{expression}` failed: measured {value:g} / 0"
            value /= counts[terms[1]]
        if not low <= value <= high:
            return f"Check `{expression}` failed: measured {value:.6g}, expected {low:g} to {high:g}"
    return None
