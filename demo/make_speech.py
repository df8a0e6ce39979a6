"""Have espeak-ng read docstrings aloud into tar shards of 48 kHz FLAC, for the run files that take speech."""

import argparse
import io
import shutil
import subprocess
import tarfile
from itertools import islice
from pathlib import Path

import soundfile
import soxr
from make_shards import library_docstrings

SPEECH = Path(__file__).resolve().parents[1] / "data/demo/speech"
RATE = 48_000


def spoken(text: str) -> bytes:
    wave = subprocess.run(
        ["espeak-ng", "--stdout"], input=text.encode(), capture_output=True, check=True
    ).stdout
    samples, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    flac = io.BytesIO()
    soundfile.write(flac, soxr.resample(samples, rate, RATE).clip(-1, 1), RATE, format="FLAC")
    return flac.getvalue()


def write_shard(path: Path, members: dict[str, bytes]) -> None:
    draft = path.with_name(f".{path.name}")
    with tarfile.open(draft, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    draft.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=SPEECH)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--clips", type=int, default=5, help="in each shard")
    options = parser.parse_args()
    if shutil.which("espeak-ng") is None:
        parser.error("espeak-ng is not installed. On Debian or Ubuntu: apt install espeak-ng")

    options.folder.mkdir(parents=True, exist_ok=True)
    sentences = (row for row in library_docstrings() if len(row["text"]) < 80)
    for number in range(options.shards):
        rows = list(islice(sentences, options.clips))
        path = options.folder / f"speech-{number:03}.tar"
        if not rows or path.exists():
            continue
        members = {"broken.flac": b"Not audio, to show how such a clip is listed."} if number == 0 else {}
        for row in rows:
            name = row["id"].replace(".", "-")  # a row of a tar is named up to the first dot
            members |= {f"{name}.flac": spoken(row["text"]), f"{name}.txt": row["text"].encode()}
        write_shard(path, members)
    print(f"{len(list(options.folder.glob('*.tar')))} shards of speech are in {options.folder}")


if __name__ == "__main__":
    main()
