import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

from consumers.encode_audio import EncodeAudio
from shardfleet import PermanentError, Run, Shard
from shardfleet.spec.checks import failed_check
from shardfleet.spec.shard import ShardListener
from shardfleet.testing import run_shard

LIGHT = {"encoder": "tests.examples.light_encoder:Loudness"}
CHECKS = Run.load(Path(__file__).parents[2] / "producers/encode_audio.toml").checks


def tone(seconds, hertz=440, rate=48_000, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    data = io.BytesIO()
    soundfile.write(data, np.stack([wave] * channels, axis=1), rate, format="FLAC")
    return data.getvalue()


def tar_of(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_clips_become_tokens_and_unreadable_ones_are_listed(tmp_path, mode):
    members = {
        "a.flac": tone(3),
        "a.txt": b"words",
        "._a.flac": b"macOS",
        "bad.wav": b"not audio",
        "blip.flac": tone(0.01),
        "B.FLAC": tone(1, rate=44_100, channels=2),
    }
    result = run_shard(
        EncodeAudio, tar_of(tmp_path / "s.tar", members, mode), params=LIGHT | {"window_seconds": 1}
    )
    rows = pq.read_table(result.output).to_pylist()
    assert [(row["clip"], len(row["tokens"] or ()), bool(row["error"])) for row in rows] == [
        ("a.flac", 150, False),
        ("bad.wav", 0, True),
        ("blip.flac", 0, True),
        ("B.FLAC", 50, False),
    ]
    assert result.counts == {"clips": 2, "unreadable": 2, "audio_seconds": 4, "tokens": 200}
    assert failed_check(CHECKS, result.counts) is None


def test_resampling_filters_what_16_khz_cannot_hold(tmp_path):
    shard = tar_of(tmp_path / "s.tar", {"low.flac": tone(1, 1000), "high.flac": tone(1, 15_000)})
    low, high = pq.read_table(run_shard(EncodeAudio, shard, params=LIGHT).output)["tokens"].to_pylist()
    assert (low[25], high[25]) == (35, 0)


def test_the_check_catches_audio_that_was_not_resampled(tmp_path):
    shard = tar_of(tmp_path / "s.tar", {"a.flac": tone(1)})
    counts = run_shard(EncodeAudio, shard, params=LIGHT | {"resample": False}).counts
    assert "measured 150" in failed_check(CHECKS, counts)


@pytest.mark.parametrize("kept", [0, 700, 1536], ids=["empty", "within a clip", "between clips"])
def test_a_truncated_archive_fails_for_good(tmp_path, kept):
    shard = tar_of(tmp_path / "s.tar", {"a.wav": b"x" * 1024, "b.wav": b"x"})
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(PermanentError, match="not a whole tar archive"):
        run_shard(EncodeAudio, shard, params=LIGHT)


def test_resuming_from_a_checkpoint_gives_the_same_output_and_counts(tmp_path):
    members = {"a.flac": tone(1), "bad.wav": b"", "b.flac": tone(2), "c.flac": tone(3)}
    archive = tar_of(tmp_path / "s.tar", members)

    class Keeper(ShardListener):
        def __init__(self):
            self.kept = []

        def counted(self, counts):
            self.counts = dict(counts)

        def keep_checkpoint(self, path, counts):
            copy = shutil.copy(path, tmp_path / f"kept-{id(self)}-{len(self.kept)}")
            self.kept.append({"checkpoint": copy, "counts": dict(counts)})

    def attempt(**resumed):
        keeper, output = Keeper(), tmp_path / "out.parquet"
        shard = Shard(
            id="s", inputs=[archive], output=output, scratch=tmp_path, fields={}, listener=keeper, **resumed
        )
        EncodeAudio(**LIGHT, checkpoint_seconds=0)(shard)
        return keeper, pq.read_table(output)

    first, whole = attempt()
    second, resumed = attempt(**first.kept[1])
    assert (resumed, second.counts, len(second.kept)) == (whole, first.counts, 2)
