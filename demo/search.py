"""Search the vectors that producers/embed.toml made, by meaning."""

import argparse
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet import Run

ROOT = Path(__file__).resolve().parents[1]
QUESTIONS = ["is this a leap year", "how alike are two strings", "get rid of a folder"]


def main() -> None:
    run = Run.load(ROOT / "producers/embed.toml")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--folder", type=Path, default=Path(run.output_location))
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.parquet"))
    if not files:
        parser.error(f"{options.folder} holds no vectors. Run `make demo` first.")

    sys.path.insert(0, str(ROOT / "consumers"))
    from embed import Embed

    model = Embed(**run.params)
    table = pa.concat_tables(pq.read_table(file) for file in files)
    vectors = np.stack(table["vector"].to_numpy())
    print(f"Searching {len(vectors):,} texts")
    for question in options.questions:
        scores = vectors @ model.embed_batch(model.tokenize([question]))[0]
        print(f"\n{question}")
        for row in np.argsort(-scores)[:3].tolist():
            found = f"{table['id'][row].as_py()}: {table['text'][row].as_py()}"
            print(f"  {scores[row]:.2f}  {textwrap.shorten(found, 100, placeholder=' ...')}")


if __name__ == "__main__":
    main()
