"""Which names are one input, and which are two."""

import pytest

from shardfleet.spec.errors import UsageError
from tests.inputs.helpers import ids_in, make_files


def link(folder, name, target):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).symlink_to(folder / target)


def test_a_file_that_links_lead_to_again_is_taken_once_by_its_own_name(tmp_path):
    make_files(tmp_path, "in/v2/a.txt", "far/b.txt")
    for name, target in {"0.txt": "in/v2/a.txt", "latest": "in/v2", "x.txt": "far/b.txt", "y": "far"}.items():
        link(tmp_path, f"in/{name}", target)
    assert ids_in(tmp_path, input="in") == ["v2/a.txt", "x.txt"]
    assert ids_in(tmp_path, input="in/*.txt") == ["0.txt", "x.txt"]
    assert ids_in(tmp_path, input=["in/latest", "in/v2"]) == ["latest/a.txt"]
    assert ids_in(tmp_path, input=["in/latest/a.txt", "in/v2/a.txt", "in/v2/a.txt"]) == ["v2/a.txt"]


def test_equal_files_in_a_content_store_are_each_an_input(tmp_path):
    make_files(tmp_path, ".git/annex/objects/hash")
    for name in ("in/cat.jpg", "in/dog.jpg"):
        link(tmp_path, name, ".git/annex/objects/hash")
    assert ids_in(tmp_path, input="in") == ["cat.jpg", "dog.jpg"]


def test_urls_that_differ_in_a_query_are_two_inputs(tmp_path, site):
    site.files["a.tar.gz"], site.habits = b"x", {"any-query"}
    first, second = ids_in(tmp_path, input=f"{site.url}/a.tar.gz?author={{ann,bob}}")
    assert (
        first == "a.tar.gz" and second.startswith("a-") and second.endswith(".tar.gz") and "bob" not in second
    )
    with pytest.raises(UsageError, match="only in their signature or token"):
        ids_in(tmp_path, input=f"{site.url}/a.tar.gz?token={{1,2}}")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["input", "manifest"])
def test_another_query_is_a_changed_input_and_another_signature_is_none(project, site, key):
    def run(query, *flags, expect=0):
        url = f"{site.url}/a.txt?{query}"
        project.configure(**{"input": None, key: url if key == "input" else project.write("m.txt", url).name})
        return project.cli("run", "run.toml", *flags, expect=expect)

    site.files["a.txt"], site.habits = b"x", {"any-query"}
    project.handler()
    run("author=ann&sig=1")
    run("author=ann&sig=2")
    site.files["a.txt"] = b"y"
    assert "has changed" in run("author=bob&sig=2", expect=2).stderr
    run("author=bob&sig=2", "--redo-changed")
    run("author=bob&sig=3")
    assert project.starts() == {"a.txt": 2}
