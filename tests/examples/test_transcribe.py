import io
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

from shardfleet.testing import run_shard

pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="4.40")

from consumers.transcribe import Transcribe


def spoken(text):
    wave = subprocess.run(
        ["espeak-ng", "-s", "130", "--stdout", text], capture_output=True, check=True
    ).stdout
    return soundfile.read(io.BytesIO(wave))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_speech_across_the_30th_second_is_kept_whole(need_model, tmp_path):
    need_model("openai/whisper-tiny", "model.safetensors")
    first, rate = spoken("The children are playing in the garden.")
    last, _ = spoken("Thank you very much for listening.")
    samples = np.concatenate([first, np.zeros(29 * rate - len(first)), last])
    soundfile.write(tmp_path / "a.flac", np.stack([samples, samples], axis=1), rate)

    result = run_shard(Transcribe, tmp_path / "a.flac", each="batch", params={"language": "en"})
    one, two = pq.read_table(result.output).to_pylist()
    assert 0 == one["start"] < one["end"] == two["start"] < 29
    assert two["end"] == pytest.approx(len(samples) / rate, abs=0.001)
    assert "playing in the garden" in one["transcript"].lower()
    assert "thank you very much" in two["transcript"].lower()
