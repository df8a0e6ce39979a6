"""Search the vectors that producers/embed_chunks.toml or embed.toml made, by meaning."""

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


def vector_files(output: Path) -> list[Path]:
    return sorted(output.glob("data/*.parquet")) or sorted(output.glob("*.parquet"))


def main() -> None:
    run, shard_run = (Run.load(ROOT / "producers" / name) for name in ("embed_chunks.toml", "embed.toml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--folder", type=Path, help="a run's output")
    options = parser.parse_args()
    folders = (
        [options.folder] if options.folder else [Path(each.output_location) for each in (run, shard_run)]
    )
    files = next(filter(None, (vector_files(folder) for folder in folders)), None)
    if not files:
        parser.error(f"{folders[0]} holds no vectors. Run `make demo` first.")

    sys.path.insert(0, str(ROOT / "consumers"))
    from embed_chunks import EmbedChunks

    model = EmbedChunks(**run.params)
    table = pa.concat_tables(pq.read_table(file) for file in files)
    vectors = np.stack(table["vector"].to_numpy())
    print(f"Searching {len(vectors):,} texts")
    for question in options.questions:
        chunks = list(model.prepare({model.column: question}))
        if not chunks:
            parser.error("A question is empty.")
        scores = vectors @ model(chunks)["vector"].mean(axis=0)
        print(f"\n{question}")
        for row in np.argsort(-scores)[:3].tolist():
            found = f"{table['id'][row].as_py()}: {table['text'][row].as_py()}"
            print(f"  {scores[row]:.2f}  {textwrap.shorten(found, 100, placeholder=' ...')}")


if __name__ == "__main__":
    main()
