"""The docs: their commands work as written, and their links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pyarrow.parquet as pq
import pytest

from tests.llm import stand_in
from tests.support.installing import ROOT, empty_environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def script_of(page):
    """Its shell blocks, and the files that its other blocks name in their first line."""
    lines = []
    for kind, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        if kind == "sh":  # `make demo` downloads a model, and `make test` is running
            lines += [line for line in text.splitlines() if not line.startswith("make ")]
        elif name := re.match(r"# (\S+\.\w+)\n", text):
            lines.append(f"cat > {name[1]} <<'END'\n{text}END")
    return "\n".join(lines)


def follow(page, project):
    """From a checkout, in an environment that lacks only shardfleet, and with no servers named."""
    checkout = project.folder / "checkout"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "data", "tests", "__pycache__")
    )
    venv = empty_environment(project.folder / "venv")
    (venv / "bin/pip").write_text(
        f'#!/bin/sh\nexec {venv}/bin/python -m pip "$@" --no-index --no-build-isolation\n'
    )
    (venv / "bin/pip").chmod(0o755)
    variables = project.environment({"PATH": f"{venv}/bin:{os.defpath}", "PYTHONPATH": ""})
    with open(log := project.folder / "log", "w") as file:
        done = subprocess.run(
            ["bash", "-ec", script_of(page)], cwd=checkout, env=variables, stdout=file, stderr=file
        )
    assert done.returncode == 0, log.read_text()
    return log.read_text()


@pytest.mark.slow
def test_the_readme(project_on):
    said = follow(ROOT / "README.md", project := project_on(None))
    assert said.count("rows_out 200") == 2
    assert any(project.folder.glob("first-job/scaled/_SUCCESS"))
    assert any(project.folder.glob("first-job/counted/data/*.parquet"))


@pytest.mark.slow
def test_the_tutorial(project_on):
    said = follow(ROOT / "docs/start/tutorial.md", project := project_on(None))
    assert "The code has changed: handler.py." in said and "1 go to the model, 199 are reused" in said
    assert "exit 4" in said and "late.jsonl, line 2" in said and "Left out 1 failed row" in said
    assert re.search(r"run: (running|incomplete), [1-9]", said), "the kill did not come in mid-run"
    rows = [
        line for file in project.folder.glob("tutorial/out/data/*") for line in file.read_text().splitlines()
    ]
    assert len(set(rows)) == len(rows) == 201
    assert (project.folder / "tutorial/report.html").exists()


def follow_here(page, project, edit=str):
    """In the project's folder, with the tests' own servers and Python."""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return project.start_program(["bash", "-ec", edit(script_of(page))], {"PATH": path}).finish()


@pytest.mark.slow
def test_the_guide_to_prompts(project):
    project.env["OPENAI_API_KEY"] = stand_in.KEY
    with stand_in.StandIn() as server:
        said = follow_here(
            ROOT / "docs/guides/llm.md",
            project,
            lambda script: script.replace("https://api.openai.com/v1", server.url).replace(
                "gpt-4o-mini", stand_in.MODEL
            ),
        )
    assert re.search(r"price .*180 calls, .* tokens, .* dollars", said)
    assert pq.read_table(project.folder / "labels/data")["positive"].to_pylist().count(True) == 40
    assert len(server.bill) == 200


@pytest.mark.slow
def test_the_guide_to_frames(project):
    said = follow_here(ROOT / "docs/guides/frames.md", project)
    assert re.search(r"b +Good +5 +4\na +Not so good +2 +11", said)


@pytest.mark.slow
def test_the_guide_to_media(project):
    follow_here(ROOT / "docs/guides/media.md", project)
    assert b'"Image"' in pq.read_table(project.folder / "pictures/data").schema.metadata[b"huggingface"]
    with tarfile.open(min(project.folder.glob("tars/data/*.tar"))) as archive:
        assert archive.getnames()[:2] == ["0.png", "0.txt"]


@pytest.mark.slow
def test_the_guide_to_steps(project):
    said = follow_here(ROOT / "docs/guides/steps.md", project)
    assert "Step embed" in said
    rows = pq.read_table(project.folder / "words/embed/data").to_pylist()
    assert min(len(row["word"]) for row in rows) == 5
    receipts = (project.folder / "words/embed/_shardfleet/receipts.jsonl").read_text().splitlines()
    assert sum(json.loads(line)["rows_reused"] for line in receipts) == len(rows)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
        ]
