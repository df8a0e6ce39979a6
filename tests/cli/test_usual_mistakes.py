"""What a new user's first mistakes print: the user's file and the cause, once, in the user's own terms."""

import json

import pytest

from shardfleet import Run, ShardfleetError, execute
from shardfleet.spec.python_terms import without_flags


def rows_project(project, handler):
    project.write("docs.jsonl", "".join(json.dumps({"text": f"word {n}"}) + "\n" for n in range(1000)))
    project.write("h.py", handler)
    return ["--handler", "h.py:f", "--input", "docs.jsonl", "--output", "out"]


def test_a_bug_in_a_row_handler_is_told_once_with_its_line(project):
    flags = rows_project(project, 'def f(row):\n    return {"n": row["text"].splitt()}\n')
    result = project.cli("run", *flags, "--each", "row", expect=5)
    assert result.stderr.count("splitt") == 1 and "(at h.py, line 2)" in result.stderr
    assert "docs.jsonl, line" in result.stdout
    for noise in ("blamed", "smaller shards", "part-0", "retries"):
        assert noise not in result.stdout


def test_a_row_handler_with_no_each_is_told_so_at_once(project):
    flags = rows_project(project, 'def f(row):\n    return {"n": row["text"]}\n')
    result = project.cli("run", *flags, expect=5)
    assert 'each = "row"' in result.stdout and "tried again" not in result.stderr


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "Give it as Run(output=...)."),
        ({"output": "o", "batch_size": 3}, "`batch_size` belongs in `rows`."),
        ({"output": "o", "rows": {"batch_size": 3}}, 'add each="row" or each="batch" to Run(...) itself'),
        ({"output": "o", "rows": {"concurrency": 3}}, "Move `concurrency` to Run(...) itself."),
    ],
)
def test_a_python_caller_hears_of_no_run_file(keys, words):
    with pytest.raises(ShardfleetError) as caught:
        Run(handler="h.py:f", input="in", **keys)
    assert words in str(caught.value)
    with pytest.raises(ShardfleetError) as caught:
        Run.from_keys({"handler": "h.py:f", "input": "in", **keys})
    assert "Run(" not in str(caught.value)


def test_a_python_caller_hears_of_keywords_and_not_of_flags(tmp_path):
    with pytest.raises(ShardfleetError, match=r"share=True cannot go with overwrite=True"):
        execute(Run(handler="h.py:f", input="in", output=tmp_path), share=True, overwrite=True)
    with pytest.raises(ShardfleetError, match=r"Run\.load"):
        execute("run.toml")
    assert (
        without_flags("  shardfleet run RUN --overwrite", "o") == "  shardfleet.execute(run, overwrite=True)"
    )
    assert without_flags("  shardfleet resume RUN", "my out") == "  shardfleet resume 'my out'"
