"""No secret is stored or shown, and a suggested command works when it is pasted."""

import base64
import re
import subprocess

import pytest

from shardfleet import Run
from shardfleet.cli.invocation import Invocation
from shardfleet.output.records import RunRecord
from shardfleet.planning.recipe import differences, stored_recipe
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.limits import Limits
from shardfleet.text.redaction import redact
from tests.rows.helpers import jsonl
from tests.support.waiting import wait_for

URL = "https://bob:hidden1@example.org/a?size=2&X-Amz-Signature=hidden2"


@pytest.mark.parametrize(
    "text",
    [
        URL,
        "postgresql://bob:hidden@db/x",
        "https://hidden0123456789abcdef@example.org/a.git",
        "Max retries exceeded with url: /a?size=2&sig=hidden (Caused by)",
        "{'Authorization': 'Bearer hidden-123456'}",
        "Incorrect key: hidden/+key, or hidden%2F%2Bkey",
    ],
)
def test_text_loses_its_secrets(monkeypatch, text):
    monkeypatch.setenv("OPENAI_API_KEY", "hidden/+key")
    assert "hidden" not in redact(text)


def test_what_only_sounds_like_a_secret_stays(monkeypatch):
    for name in ("GIT_AUTHOR_NAME", "TOKENIZERS_PARALLELISM", "KEYBOARD", "MAX_TOKENS"):
        monkeypatch.setenv(name, "ordinary")
    assert redact("an ordinary text & more?") == "an ordinary text & more?"


def test_a_recipe_is_stored_without_its_secrets_and_still_tells_a_change(monkeypatch):
    def run(**changes):
        params = {"source": URL, "api_key": "hidden-3", "note": "hidden-4", "sort_key": "speaker"}
        return Run(
            command=["get", "--token", "hidden-5"], num_shards=1, output="out", params=params | changes
        )

    monkeypatch.setenv("HF_TOKEN", "hidden-4")
    record = RunRecord(format=2, run_id="a", name="a", recipe=stored_recipe(run()), limits=Limits())
    assert b"hidden" not in record.as_json() and b"speaker" in record.as_json()
    monkeypatch.delenv("HF_TOKEN")  # as on another host
    assert not differences(record.recipe, run(source=URL.replace("hidden2", "signed-anew")))
    for change in ({"source": URL.replace("size=2", "size=3")}, {"api_key": "hidden-6"}):
        [difference] = differences(record.recipe, run(**change)).values()
        assert "hidden" not in difference


def test_a_suggestion_is_whole_or_is_not_a_command(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hidden-1")

    def suggestion(*flags):
        return Invocation(flags, has_handler=True).spelt_out("shardfleet run RUN --overwrite")

    flags = ["--input", "https://example.org/a?author=ann", "--param", "key=it's hidden-1"]
    pasted = subprocess.check_output(
        ["sh", "-c", suggestion(*flags).replace("shardfleet run", "printf '%s\\n'")]
    )
    assert pasted.decode().splitlines() == [*flags, "--overwrite"] and "hidden" not in suggestion(*flags)
    assert suggestion("--input", URL) == "Give `run` the same run file and flags, and --overwrite"
    assert "RUN" not in Invocation(stage="out").spelt_out("shardfleet run RUN")


def in_redis(project):
    with Ledger(project.urls) as server:
        keys = server.command("KEYS", f"shardfleet:{project.run_id}:*")
        commands = {"hash": ["HGETALL"], "list": ["LRANGE", 0, -1], "string": ["GET"]}
        found = [(key, commands.get(server.command("TYPE", key))) for key in keys]
        return str([server.command(command[0], key, *command[1:]) for key, command in found if command])


@pytest.mark.slow
def test_failures_leave_no_secret_in_the_output_redis_the_report_or_the_terminal(project):
    project.module("""
        os.environ["LATE_API_KEY"] = "hid" + "den3"

        def f(row, password, access_token):
            print("using", os.environ["MY_TOKEN"], password)
            if row["id"] != "ok":
                raise ValueError(f"{row['id']} {os.environ['LATE_API_KEY']} {access_token}")
            return {}
    """)
    project.configure(
        each="row", input="in.jsonl", max_attempts=1, rows={"per_shard": 3, "max_failed_rows": 1},
        params={"password": "hidden4"}, tuning={"access_token": "hidden5"},
    )  # fmt: skip
    jsonl(project.folder / "in.jsonl", [{"id": one} for one in ("ok", URL, "ok", "ok", URL, URL)])
    done = project.cli("run", "run.toml", env={"MY_TOKEN": "hidden6"}, expect=4)
    project.cli("report", "out", "out/report.html")
    stored = b"".join(path.read_bytes() for path in project.out.rglob("*") if path.is_file())
    assert b"ValueError" in stored and not re.search(rb"hidden\d", stored)
    assert "ValueError" in in_redis(project) and "hidden" not in in_redis(project) + done.stdout + done.stderr


@pytest.mark.slow
def test_a_shard_with_a_signed_url_is_offered_without_it_and_can_still_be_taken(project):
    project.setup(
        0, 'note("row", url=shard.fields["url"])\nif shard.id == "0": gate()', input=None, manifest="m.csv"
    )
    project.write("m.csv", "id,url\n" + "".join(f"{n},{URL}\n" for n in range(2)))
    project.publish()
    first = project.consume()
    with Ledger(project.urls) as server:
        offers = wait_for(
            lambda: server.command("HVALS", RunLedger(server, project.run_id).key("offers")), "an offer"
        )
    assert not any(b"hidden" in base64.b64decode(offer) for offer in offers)
    project.consume()
    project.wait_status(lambda status: status.shards.done == 1, "the other consumer's output")
    project.open_gate()
    first.finish()
    assert [row["url"] for row in project.notes("row")] == [URL, URL]
