"""Four steps: cut documents into chunks, drop those that are not prose, embed the rest, and classify them.

pip install shardfleet torch transformers
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardfleet import PermanentError

Row = dict[str, Any]


class Chunk:
    """Makes a row of each paragraph, or of each `max_words` of a long one."""

    def __init__(self, column: str = "text", max_words: int = 120) -> None:
        self.column = column
        self.max_words = max_words

    def prepare(self, row: Row) -> Iterator[str]:
        file = row.get("file")
        text = file.read_text("utf-8-sig") if isinstance(file, Path) else row[self.column]
        if not isinstance(text, str):
            raise PermanentError(f"`{self.column}` holds {type(text).__name__}, not text.")
        for paragraph in re.split(r"\n\s*\n", text):
            words = paragraph.split()
            for start in range(0, len(words), self.max_words):
                yield " ".join(words[start : start + self.max_words])

    def __call__(self, chunk: str) -> Row:
        return {"text": chunk}


def keep_prose(row: Row, min_words: int = 5) -> Row | None:
    """Drops a chunk that is short, or is mostly digits and signs. It adds no column."""
    text = row["text"]
    letters = sum(character.isalpha() for character in text)
    return {} if len(text.split()) >= min_words and letters > len(text) / 2 else None


class TextModel:
    """What the two models have in common. torch is imported late, so that the steps above need not wait for it."""

    def __init__(self, name: str, model_class: Any) -> None:
        import torch
        import transformers

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = model_class.from_pretrained(name).eval().to(self.device)
        self.model.requires_grad_(False)

    def size(self, row: Row) -> int:
        return len(row["text"])

    def tokens_of(self, rows: list[Row]) -> Any:
        texts = [row["text"] for row in rows]
        return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)


class Embed(TextModel):
    """`model` should use mean pooling."""

    def __init__(self, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        from transformers import AutoModel

        super().__init__(model, AutoModel)

    def __call__(self, rows: list[Row]) -> Row:
        tokens = self.tokens_of(rows)
        states = self.model(**tokens).last_hidden_state
        sums = (states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return {"vector": (sums / sums.norm(dim=1, keepdim=True)).cpu().numpy()}


class Classify(TextModel):
    def __init__(self, model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__(model, AutoModelForSequenceClassification)

    def __call__(self, rows: list[Row]) -> Row:
        scores, classes = self.model(**self.tokens_of(rows)).logits.softmax(dim=1).max(dim=1)
        labels = [self.model.config.id2label[index] for index in classes.tolist()]
        return {"label": labels, "score": scores.cpu().numpy()}
