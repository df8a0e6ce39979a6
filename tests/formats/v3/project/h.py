import os
from pathlib import Path


def f(row):
    is_later = "LATER" in os.environ
    if row["n"] == 3:
        return None
    return {"text": Path("prompt.txt").read_text() + str(row["n"]), "later": is_later}
