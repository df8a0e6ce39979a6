import os
import time


def f(row):
    mended = "MENDED" in os.environ
    if row["n"] >= 4 and not mended:
        time.sleep(1000)
    return {"score": 0.5 if row["n"] >= 4 else None, "mended": mended}
