"""A file that is not text is called what it is, wherever text was wanted."""

import io
import random

import numpy as np
import pytest
import soundfile
from PIL import Image

from shardfleet.spec.errors import UsageError
from shardfleet.spec.run_file import read_run_file
from tests.inputs.helpers import jobs_in
from tests.rows.helpers import through, unchanged

QUIET = (np.sin(np.arange(8000) / 9) * 40).astype("<i2")  # every other byte is 0 or 255, as in UTF-16


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


FILES = [
    ("not text", lambda: saved(lambda file: soundfile.write(file, QUIET, 8000, format="WAV"))),
    ("not text", lambda: saved(lambda file: soundfile.write(file, QUIET, 8000, format="FLAC"))),
    ("not text", lambda: b"ID3\x04\x00" + bytes(300)),
    ("not text", lambda: saved(lambda file: Image.new("L", (9, 9)).save(file, "PNG"))),
    ("not text", lambda: saved(lambda file: Image.new("L", (9, 9)).save(file, "JPEG"))),
    ("not text", lambda: saved(lambda file: np.save(file, QUIET))),
    ("not text", lambda: saved(lambda file: Image.new("L", (9, 9)).save(file, "TIFF"))),
    ("not text", QUIET.tobytes),
    ("not text", lambda: b"\xff\xfe" + random.Random(0).randbytes(3000)),
]
USES = {
    "manifest": lambda path: jobs_in(path.parent, manifest=path.name),
    "split": lambda path: jobs_in(path.parent, input=path.name, split="1MiB"),
    "row table": lambda path: through(unchanged, path, format="csv"),
    "run file": read_run_file,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("kind", "content"), FILES)
def test_a_binary_file_is_not_taken_for_utf_16(tmp_path, use, kind, content):
    (path := tmp_path / "a.dat").write_bytes(content())
    with pytest.raises(UsageError, match=f" is {kind}\\."):
        USES[use](path)
