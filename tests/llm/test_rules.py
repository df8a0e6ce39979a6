"""The keys of `[llm]`, its templates and its schemas."""

import json

import pyarrow as pa
import pytest

from shardfleet import PermanentError, Run, ShardfleetError
from shardfleet.llm.answers import AnswerReader, BadAnswerError, column_types
from shardfleet.llm.refusals import ErrorReply, Meaning, wait_asked_for
from shardfleet.spec.prompt_template import PromptTemplate
from tests.llm.stand_in import PRICE, SCHEMA

LLM = {"url": "http://127.0.0.1:1/v1", "model": "m", "prompt": "{{ text }}"}


def run_with(llm=None, **keys):
    return Run(input="in", output="out", llm=LLM | (llm or {}), **keys)


@pytest.mark.parametrize(
    ("llm", "keys", "says"),
    [
        ({}, {"quota": {"dollars": 5}}, "has no `price`"),
        ({"price": PRICE}, {"quota": {"dollars": 5}}, "max_tokens"),
        ({}, {"quota": {"tokens": 5000}}, "max_tokens"),
        ({}, {"quota": {"token": "5/s"}}, "Did you mean `tokens`"),
        ({"prompt": "Label {text}"}, {}, "uses no column"),
        ({"prompt": "{{ Review text }}"}, {}, "not a valid template"),
        ({"prompt": "{{ text | nosuch }}"}, {}, "not a valid template"),
        ({"url": None}, {}, "exactly one of `url`"),
        ({"model": ""}, {}, "`llm.model` is missing"),
        ({"key_env": "sk-proj-abcdef"}, {}, "not the key itself"),
        ({"body": {"stream": True}}, {}, "sets `stream` itself"),
        ({"schema": "nowhere.json"}, {}, "Cannot read `llm.schema`"),
        ({"schema": {"label": "string"}}, {}, "no `properties`"),
        ({"schema": {"properties": {"a": {"type": "text"}}}}, {}, "not a valid JSON Schema"),
        ({"schema": {"properties": {"a": {"$ref": "http://127.0.0.1:1/a"}}}}, {}, "which is not in it"),
        ({}, {"handler": "h.py:f"}, "exactly one of"),
        ({}, {"each": "batch"}, "one row at a time"),
    ],
)
def test_what_cannot_work_is_refused(llm, keys, says):
    with pytest.raises(ShardfleetError, match=says) as raised:
        run_with(llm, **keys)
    assert "sk-proj" not in str(raised.value)


def test_the_recipe_has_the_schemas_content_and_not_where_the_model_is(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    elsewhere = {"url": "https://example.com/v1/", "key_env": "OTHER", "price": PRICE, "schema": "s.json"}
    run = run_with(elsewhere, base_dir=tmp_path, quota={"calls": 5})
    assert run.recipe == run_with({"schema": SCHEMA}).recipe != run_with().recipe
    assert Run.from_keys(run.model_dump(exclude_unset=True)).recipe == run.recipe
    assert (run.requires.gpus, run.races_stragglers) == (0, False)


@pytest.mark.parametrize(
    ("source", "row", "columns", "filled"),
    [
        ("{{ a }}!", {"a": "{{ b }} <i>", "b": 1}, ["a"], "{{ b }} <i>!"),
        ("{{ a }}{{ range }}\n", {"a": None}, ["a", "range"], "\n"),
        ("{% for t in tags %}{{ t | upper }}{% endfor %} {{ tags }}", {"tags": ["é"]}, ["tags"], 'É ["é"]'),
        ("{{ row['A b'] }} {{ row.c }}", {"A b": 1, "c": 2}, ["A b", "c"], "1 2"),
        ("{{ row }}", {"row": 7}, ["row"], "7"),
    ],
)
def test_a_template_names_its_columns_and_a_rows_text_stays_text(source, row, columns, filled):
    template = PromptTemplate(source, "llm.prompt")
    assert (template.columns, template.filled(row)) == (columns, filled)


@pytest.mark.parametrize("source", ["{{ a.__class__.__mro__ }}", "{{ a.nosuch }}", "{{ data }}"])
def test_a_template_is_strict_and_sandboxed(source):
    with pytest.raises(PermanentError, match="cannot be filled in"):
        PromptTemplate(source, "llm.prompt").filled({"a": "text", "data": b"1"})


def test_a_schemas_properties_give_the_columns_types():
    schema = {
        "$defs": {"Span": {"type": "object", "properties": {"at": {"type": "integer"}}}},
        "properties": {
            "label": {"enum": ["a", None]},
            "score": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "spans": {"type": "array", "items": {"$ref": "#/$defs/Span"}},
            "either": {"type": ["string", "integer"]},
        },
    }
    llm = run_with({"schema": schema}).llm
    assert list(column_types(llm).values())[:4] == [
        pa.string(),
        pa.float64(),
        pa.list_(pa.struct({"at": pa.int64()})),
        pa.string(),
    ]
    reader = AnswerReader(llm.schema)
    columns = reader.columns_of('```json\n{"spans": [{"at": 1, "more": 2}], "either": 3, "more": 4}\n```')
    assert columns == {"label": None, "score": None, "spans": [{"at": 1}], "either": 3}
    for answer, fault in [('{"score": NaN}', "not JSON"), ("[]", "object"), ('{"label": "b"}', "label")]:
        with pytest.raises(BadAnswerError, match=fault):
            reader.columns_of(answer)


@pytest.mark.parametrize(
    ("status", "error", "meaning"),
    [
        (429, {"code": "rate_limit_exceeded"}, Meaning.WAIT),
        (429, "<html>Slow down</html>", Meaning.WAIT),
        (429, {"message": "Request too large for small-1 on tokens per min"}, Meaning.BAD_ROW),
        (429, {"type": "insufficient_quota"}, Meaning.NO_CREDIT),
        (404, {"message": "The model `x` does not exist."}, Meaning.NO_SUCH_MODEL),
        (400, {"param": "messages[0].content"}, Meaning.BAD_ROW),
        (400, {"param": "max_tokens", "message": "The maximum context length is 10."}, Meaning.BAD_ROW),
        (400, {"param": "max_tokens"}, Meaning.BAD_FIELD),
        (503, None, Meaning.PASSING),
    ],
)
def test_what_an_error_means(status, error, meaning):
    assert ErrorReply.of(status, error).meaning is meaning


def test_the_wait_that_a_server_asks_for():
    headers = [{"retry-after-ms": "250", "retry-after": "1"}, {"retry-after": "2"}, {"retry-after": "soon"}]
    assert list(map(wait_asked_for, headers)) == [0.25, 2, None]
