from shardfleet.usercode.code_hash import own_files


def test_the_code_is_every_own_file_that_is_imported_however_late_and_wherever_it_lies(tmp_path):
    files = {
        "job/h.py": "import json, pytest\ndef f(shard):\n    import helper\n    from tools.text import clean\n",
        "job/helper.py": "import h, missing",
        "lib/tools/__init__.py": "",
        "lib/tools/text.py": "from . import words\nfrom .deep.rules import RULES",
        "lib/tools/words.py": "not Python at all",
        "lib/tools/deep/rules.py": "",
    }
    for name, text in (files | {"job/unused.py": "", "lib/tools/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = own_files(str(tmp_path / "job/h.py"), (), [str(tmp_path / "job"), str(tmp_path / "lib")])
    assert found == {str(tmp_path / name) for name in files}
