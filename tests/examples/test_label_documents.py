import json

import pyarrow.parquet as pq
import pytest

from shardfleet.cli.starters.writer import start

pytest.importorskip("transformers")


@pytest.mark.every_version
def test_the_example_labels_the_prose_of_its_documents_with_real_models(project, need_model):
    need_model("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    need_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "model.safetensors")
    start(project.folder, "project", "label_documents", None)
    project.cli("run", "run.toml")

    rows = pq.read_table(project.out / "classify/data").to_pylist()
    assert [row["id"] for row in rows] == [number for number in range(40) for _ in range(3)]
    assert {row["label"] for row in rows if "great, and I love it" in row["text"]} == {"POSITIVE"}
    assert {row["label"] for row in rows if "poor, and I want a refund" in row["text"]} == {"NEGATIVE"}
    assert all(sum(number**2 for number in row["vector"]) == pytest.approx(1, abs=1e-4) for row in rows)

    [steps] = project.folder.glob("*.py")
    steps.write_text(steps.read_text().replace('"label": labels', '"mood": labels'))
    plan = json.loads(project.cli("plan", "run.toml", "--json").stdout)
    assert [name for name, step in plan["steps"].items() if step["shards"]["remake"]] == ["classify"]
