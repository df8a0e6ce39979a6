"""A first project: a handler, its run file and sample data."""

import io
import itertools
import json
import math
import re
import struct
import tarfile
import wave
from collections.abc import Callable
from typing import NamedTuple

from shardfleet.cli.starters.shipped import Files, shipped, template
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.spec.errors import DriverError, UsageError
from shardfleet.text.display import one_line, suggestion

RUN_FILE = "run.toml"


def _reviews() -> Files:
    things = ("kettle", "lamp", "chair", "radio", "blanket", "bicycle", "teapot", "umbrella")
    verdicts = ("is great", "is good", "came broken", "is poor", "arrived on Monday")
    endings = ("I love it", "I want a refund", "it is blue", "nothing to add", "my cat agrees")
    texts = [
        f"The {thing} {verdict}, and {ending}."
        for ending, thing, verdict in itertools.product(endings, things, verdicts)
    ]
    lines = [json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts)]
    return {
        f"data/reviews-{part}.jsonl": "".join(lines[part * 25 : part * 25 + 25]).encode() for part in range(8)
    }


def _documents() -> Files:
    """Make 40 documents, each of a heading, three reviews and a line of figures."""
    reviews = [json.loads(line)["text"] for file in _reviews().values() for line in file.splitlines()]
    lines = []
    for number in range(40):
        paragraphs = [f"Week {number + 1}", *reviews[number::41][:3], f"{number} 12 / 40 = 30 % + 7"]
        lines.append(json.dumps({"id": number, "text": "\n\n".join(paragraphs)}) + "\n")
    return {f"data/documents-{part}.jsonl": "".join(lines[part * 10 :][:10]).encode() for part in range(4)}


def _images() -> Files:
    """Make eight colour gradients, as 64 by 64 BMP files."""
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 64 * 64 * 3, 54, 40, 64, 64, 1, 24)
    files = {}
    for number in range(8):
        pixels = [bytes([4 * x, 4 * y, 32 * number]) for y in range(64) for x in range(64)]
        files[f"data/gradient-{number}.bmp"] = header + b"".join(pixels)
    return files


def _tone(pitch: int) -> bytes:
    """Make two seconds of a sine wave, as a WAV file."""
    rate = 16000
    samples = [int(8000 * math.sin(math.tau * pitch * n / rate)) for n in range(2 * rate)]
    clip = io.BytesIO()
    with wave.open(clip, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(struct.pack(f"<{len(samples)}h", *samples))
    return clip.getvalue()


def _tones() -> Files:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for pitch in (220, 330, 440):
            clip = _tone(pitch)
            member = tarfile.TarInfo(f"tone-{pitch}.wav")
            member.size = len(clip)
            archive.addfile(member, io.BytesIO(clip))
    return {"data/tones.tar": buffer.getvalue()}


def _requests() -> Files:
    return {"data/requests.jsonl": shipped("demo/requests.jsonl")["demo/requests.jsonl"]}


class Example(NamedTuple):
    input: str
    samples: Callable[[], Files]
    needs: str


_ONNX = "huggingface-hub numpy onnxruntime tokenizers"
_LLM = "jinja2 jsonschema openai pillow"
EXAMPLES = {
    "classify_images": Example("data", _images, "pillow timm"),
    "embed": Example("data/*.jsonl", _reviews, _ONNX),
    "embed_chunks": Example("data/*.jsonl", _reviews, _ONNX),
    "encode_audio": Example(
        "data/*.tar",
        _tones,
        "neucodec soundfile soxr torch==2.11.* torchao==0.17.0 torchaudio==2.11.0",
    ),
    "generate": Example("data/*.jsonl", _requests, f"vllm {_LLM}"),
    "label": Example("data/*.jsonl", _reviews, _LLM),
    "label_documents": Example("data/*.jsonl", _documents, "torch transformers"),
    "transcribe": Example("data/*.tar", _tones, "soundfile soxr torch transformers"),
}


def first_project() -> Files:
    return {"handler.py": template("rows.py.txt"), RUN_FILE: template("rows.toml"), **_reviews()}


def _requirements(example: Example) -> bytes:
    """Write requirements.txt. Only ONNX Runtime needs another package for a GPU; torch and vLLM come with it."""
    for_gpu = {"onnxruntime": "onnxruntime-gpu[cuda,cudnn]"} if _has_nvidia_card() else {}
    return "".join(f"{for_gpu.get(name, name)}\n" for name in example.needs.split()).encode()


def _has_nvidia_card() -> bool:
    try:
        return any(card.vendor == "nvidia" for card in survey_cards())
    except DriverError:
        return True


def example_project(wanted: str) -> Files:
    name = wanted.strip().lower().replace("-", "_").removesuffix(".py")
    if name not in EXAMPLES:
        raise UsageError(
            f"There is no example `{one_line(wanted)[:80]}`. {suggestion(name, EXAMPLES)}".strip(),
            f"Choose one of: {', '.join(EXAMPLES)}.",
        )
    example = EXAMPLES[name]
    handlers = shipped(f"consumers/{name}.py")  # a prompt has none
    [run_file] = shipped(f"producers/{name}.toml").values()
    _, _, keys = run_file.decode().partition("\n")  # the first line is a comment that is replaced below
    keys = keys.replace("../consumers/", "")
    for key, value in (("input", example.input), ("output", "out")):
        keys = re.sub(rf"(?m)^{key} = .*", f'{key} = "{value}"', keys)
    keys = re.sub(r"(?m)^max_failed_rows = .*\n", "", keys)  # no sample here is broken on purpose
    return {
        **{f"{name}.py": handler for handler in handlers.values()},
        RUN_FILE: f"# Point `input` at your own data.\n{keys}".encode(),
        "requirements.txt": _requirements(example),
        **example.samples(),
    }
