"""Web pages in JSON Lines, to be cleaned and cut into chunks. It is pure Python, so it holds the GIL."""

import json
import math
import unicodedata
from html.parser import HTMLParser
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_CHUNK_WORDS = 200
_MARKUP = ("<p>{}</p>", '<a href="/page?id=7&amp;s=1">{}</a>', "<li><b>{}</b></li>", '<td class="c">{}</td>')


class _Text(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.words: list[str] = []

    def handle_data(self, data: str) -> None:
        self.words += unicodedata.normalize("NFKC", data).casefold().split()


def prepare(html: str) -> list[str]:
    text = _Text()
    text.feed(html)
    text.close()
    return [" ".join(text.words[n : n + _CHUNK_WORDS]) for n in range(0, len(text.words), _CHUNK_WORDS)]


def write(stem: Path, ids: list[str], random: "np.random.Generator") -> list[int]:
    pick, chunks = Random(random.random()), []
    words = [
        "".join(pick.choices([*ascii_lowercase, "É", "&amp;"], k=pick.randint(2, 9))) for _ in range(5000)
    ]
    with stem.with_suffix(".jsonl").open("w") as file:
        for name in ids:
            lengths = pick.choices(range(1, 5), k=pick.randint(50, 1150))
            html = "\n".join(pick.choice(_MARKUP).format(" ".join(pick.choices(words, k=n))) for n in lengths)
            print(json.dumps({"id": name, "html": html}), file=file)
            chunks.append(math.ceil(sum(lengths) / _CHUNK_WORDS))
    return chunks
