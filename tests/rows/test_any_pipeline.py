"""Whatever the shapes, limits and failures, the pipeline writes what a plain loop would."""

import asyncio
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from shardfleet.handler.rows import flow
from tests.rows.helpers import parquet, through

fates = st.sampled_from(["good"] * 6 + ["dropped", "bad prepare", "bad call", "returned error"])


def handler_for(plan, fits, *, sorts, is_async):
    class Handler:
        def prepare(self, row):
            items, fate = plan[row["n"]]
            yield from ((row["n"], part) for part in range(items))
            if fate == "bad prepare":
                raise ValueError(fate)

        def __call__(self, batch):
            if len(batch) > fits:
                raise RuntimeError("CUDA out of memory")
            if any(plan[n][1] == "bad call" for n, _ in batch):
                raise ValueError
            others = {"dropped": None, "returned error": ValueError()}
            return [others.get(plan[n][1], {"part": part}) for n, part in batch]

    class Async(Handler):
        async def __call__(self, batch):
            await asyncio.sleep(0)
            return super().__call__(batch)

    if sorts:
        Handler.size = lambda self, item: hash(item) % 7
    return Async if is_async else Handler


@given(
    st.lists(st.tuples(st.integers(0, 5), fates), max_size=40),
    st.fixed_dictionaries({key: st.integers(1, 6) for key in ("batch_size", "workers", "concurrency")}),
    st.fixed_dictionaries({"sorts": st.booleans(), "is_async": st.booleans(), "fits": st.integers(1, 8)}),
    st.sets(st.sampled_from(["RAW_BYTES", "READY_BYTES", "UNWRITTEN_BYTES", "WRITE_BYTES"])),
    st.integers(1, 50),
)
def test_the_rows_are_those_of_a_plain_loop(tmp_path_factory, plan, keys, traits, tight, group):
    plan = [*plan[:20], (1, "good"), *plan[20:]]
    path = parquet(tmp_path_factory.mktemp("any") / "in.parquet", len(plan), group)
    with mock.patch.dict(vars(flow), dict.fromkeys(tight, 1)):
        result = through(handler_for(plan, **traits), path, "batch", max_failed_rows="100%", **keys)
    assert result.rows == [
        {"n": n, "part": part}
        for n, (items, fate) in enumerate(plan)
        if fate == "good"
        for part in range(items)
    ]
    assert [row for row, _ in result.failed_rows] == [
        f"in.parquet, row {n}"
        for n, (items, fate) in enumerate(plan)
        if fate == "bad prepare" or (items and fate in ("bad call", "returned error"))
    ]
