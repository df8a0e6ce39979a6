"""A handler of single rows."""

from wording import emphasise

from benchmarks.edits.calls import note_call


def unused() -> str:
    return "never called"


def model(text: str) -> str:
    note_call(text)
    return f"answer: {emphasise(text)}"


def handle(row: dict[str, str]) -> dict[str, str]:
    return {"answer": model(row["text"])}
