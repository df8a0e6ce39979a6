"""The page, in real Chromium and over plain HTTP."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from shardfleet.spec.compat import module_command
from shardfleet.views.page.server import is_own_name
from tests.steps.job import Job
from tests.support.cards import GIB, Cards
from tests.support.waiting import wait_for

HOSTILE = "<img src=x onerror=alert(1)>'\"&amp;.txt"
SCRIPT = "</pre></script><script>alert(2)</script>"


def serve(project, *words, **options):
    command = project.start("ui", *words, **options)
    return command, wait_for(lambda: re.match(r"(http://\S+)\n", command.text), "the address")[1]


def get(address, **options):
    return httpx.get(address, trust_env=False, timeout=60, **options)


def shows(tab, selector, text):
    tab.locator(selector).filter(has_text=re.compile(f"^{re.escape(text)}$")).wait_for()


def test_a_live_run_advances_as_status_says_and_the_page_owns_up_when_it_is_stale(project, tab, tmp_path):
    cards = Cards(tmp_path, 1)
    cards.set(0, utilization=73, memory_used=6 * GIB)
    # By their turn, since shards that the consumer has given back may come in another order.
    turn = 'turn = len((HERE / "notes.jsonl").read_text().splitlines()) - 1'
    project.setup(9, f'{turn}\ngate("abc"[turn // 3], shard)')
    ui, address = serve(project, "run.toml")
    tab.goto(address)
    shows(tab, "#state", "unpublished")

    run = project.start("run", "run.toml", env=cards.env)
    for gate, done in (("a", 3), ("b", 6)):
        project.open_gate(gate)
        shows(tab, "#done", str(done))
        shows(tab, "#shards-running", "1")
        status = json.loads(project.cli("status", "run.toml", "--json").stdout)
        assert status["state"] == tab.inner_text("#state")
        assert str(status["shards"]["total"]) == tab.inner_text("#total")
        for part in ("done", "running", "queued"):
            assert str(status["shards"][part]) == tab.inner_text(f"#shards-{part}")
        assert status["consumers"][0]["id"] in tab.inner_text("#consumers")
    tab.locator("#consumers").filter(has_text="GPU 73%, 6.0 GiB").wait_for()
    tab.locator("#consumers svg.gpu").wait_for()
    assert tab.is_hidden("#stale")

    project.open_gate("c")
    run.finish()
    shows(tab, "#state", "complete")
    assert "made s000.txt" in tab.inner_text("#rows")
    assert tab.complaints == []

    ui.terminate()
    ui.finish()
    tab.locator("#stale").filter(has_text="is gone").wait_for()
    shows(tab, "#done", "9")


def test_a_failure_opens_by_keyboard_and_markup_stays_text_live_and_in_a_report(project, tab):
    project.setup(
        2,
        f"""
        print({SCRIPT!r})
        if "img" in shard.id:
            raise ValueError({SCRIPT!r})
        shard.output.write_text(json.dumps({{"<b>": {SCRIPT!r}}}))
        return
        """,
        max_attempts=1,
        name="<script>alert(3)</script>",
    )
    project.write(f"in/{HOSTILE}", "text")
    project.cli("run", "run.toml", expect=4)
    project.urls = None  # so from the output alone
    project.cli("report", "run.toml", "report.html")
    assert b"<script" not in (project.folder / "report.html").read_bytes()

    for address in (serve(project, "run.toml")[1], (project.folder / "report.html").as_uri()):
        tab.goto(address)
        assert tab.is_hidden("#failures pre >> nth=0")
        while tab.evaluate("document.activeElement.tagName") != "SUMMARY":
            tab.keyboard.press("Tab")
        tab.keyboard.press("Enter")
        traceback, log, command = tab.locator("#failures pre").all_inner_texts()
        assert traceback.startswith("Traceback") and f"ValueError: {SCRIPT}" in traceback
        assert SCRIPT in log and SCRIPT in tab.inner_text("#rows")
        assert HOSTILE in tab.inner_text("#failures")
        assert "s000.txt" in tab.inner_text("#slowest")
        assert tab.locator("main img, main script").count() == 0
        assert tab.complaints == []
    assert "ValueError" in project.cli(*shlex.split(command)[1:], expect=4).stderr


def test_it_follows_the_viewers_theme_and_fits_a_phone(project, tab):
    project.setup(2)
    project.cli("run", "run.toml")
    tab.goto(serve(project)[1])
    tab.click(f"#run-{project.run_id}")
    shows(tab, "#done", "2")
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    tab.set_viewport_size({"width": 380, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    assert tab.complaints == []


@pytest.mark.every_version
def test_it_needs_its_token_and_its_own_name_and_takes_no_orders(project):
    project.setup(1)
    _, address = serve(project, "run.toml")
    bare = address.partition("?")[0]
    assert bare.startswith("http://127.0.0.1:") and get(address).status_code == 200
    for refused in (
        get(bare),
        get(f"{bare}?token=é"),
        get(address[:-1]),
        get(address, headers={"Host": "rebound.example"}),
        get(address, headers={"Host": "127.0.0.1.rebound.example:80"}),
    ):
        assert refused.status_code == 403 and "run" not in refused.text
    assert httpx.post(address, trust_env=False).status_code == 501
    port = bare.rstrip("/").rpartition(":")[2]
    assert "--port" in project.cli("ui", "run.toml", "--port", port, expect=2).stderr


@pytest.mark.parametrize(
    ("host", "bound_to", "allowed"),
    [
        ("localhost:9000", "127.0.0.1", True),
        ("[::1]:9000", "::1", True),
        ("10.0.0.5:80", "127.0.0.1", False),
        ("box", "127.0.0.1", False),
        ("", "127.0.0.1", False),
        ("10.0.0.5:80", "0.0.0.0", True),
        ("BOX:80", "0.0.0.0", True),
        ("box.other.example", "0.0.0.0", False),
    ],
)
def test_which_names_are_its_own(host, bound_to, allowed):
    assert bool(is_own_name(host, bound_to, "box.lab.example")) == allowed


def test_run_prints_an_address_on_a_terminal_only(project):
    project.setup(1, "gate()")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*module_command("shardfleet"), "run", "run.toml"],
        cwd=project.folder, env=project.environment(), stdout=subprocess.DEVNULL, stderr=theirs,
    ) as run, open(ours) as terminal:  # fmt: skip
        os.close(theirs)
        try:
            address = terminal.readline().split()[-1]
            project.wait_starts(1)
            wait_for(lambda: 'id="shards-running">1<' in get(address).text, "the page to show the shard")
        finally:
            project.open_gate()
        with pytest.raises(OSError):  # how a terminal ends
            terminal.read()
    assert run.returncode == 0
    assert "http" not in project.cli("run", "run.toml").stderr


def test_a_report_shows_failed_rows_and_first_rows_from_disk_and_bucket(project, place):
    project.write("in/a.jsonl", "".join(json.dumps({"n": n}) + "\n" for n in (1, 0, 4)))
    project.module("def f(row):\n    return {'inverse': 1 / row['n']}")
    project.configure(
        input="in/*.jsonl", each="row", output=f"{place}/out", rows={"max_failed_rows": 1, "per_shard": 3}
    )
    project.cli("run", "run.toml")
    project.urls = None
    project.cli("report", f"{place}/out", "report.html")
    page = (project.folder / "report.html").read_text()
    assert "<td>0.25</td>" in page and "--retry-failed" in page
    assert "ZeroDivisionError" in page and "1 / row[" in page


@pytest.mark.slow
def test_a_report_opens_the_releases_output_and_overwrites_nothing_of_the_users(project):
    shutil.copytree(Path(__file__).parents[2] / "formats/v1/project", project.folder, dirs_exist_ok=True)
    [output, *_] = [path.parents[1] for path in sorted(project.folder.glob("*/_shardfleet/run.json"))]
    project.cli("report", output, "report.html")
    assert 'id="done"' in (project.folder / "report.html").read_text()
    project.write("notes.txt", "mine")
    for words, hint in ((["notes.txt"], "exists"), (["no/such/r.html"], "Cannot write"), ([], "needs")):
        assert hint in project.cli("report", output, *words, expect=2).stderr
    assert (project.folder / "notes.txt").read_text() == "mine"
    assert "No run has been published" in project.cli("ui", "nowhere", expect=2).stderr


def test_a_pipelines_page_shows_each_step_and_the_bottleneck_and_leads_to_a_steps_own(project, tab):
    job = Job(project, 8)
    job.steps = {name: job.steps[name] for name in ("chunk", "keep")}
    job.steps["chunk"]["tuning"] = {"seconds": 0.05}
    job.configure()
    job.run()
    _, address = serve(project, "out")
    tab.goto(address)
    shows(tab, "#state", "complete")
    assert "bottleneck" in tab.inner_text("#step-chunk")
    assert "2/2 shards done" in tab.inner_text("#step-keep")
    assert "word0" in tab.inner_text("#rows-keep")
    tab.click("#link-keep")
    shows(tab, "#total", "2")
    assert "run/keep" in tab.inner_text("#header")
