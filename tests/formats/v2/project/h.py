import os
import time


def f(row):
    if row["n"] == 3:
        raise ValueError("a bad row")
    if row["n"] == 15 and "MENDED" not in os.environ:
        time.sleep(2)
        os._exit(1)
    return {"mended": "MENDED" in os.environ, "note": "last" if row["n"] == 9 else None}
