"""Telling a text file from others, and tidying the cells that people type."""

import json
import re
import unicodedata

BLANKS = " \t\n\r\u00a0\u200b\ufeff"
# Only those for which people need other advice than for any file that is not text, or that would pass for text.
_BINARY_FORMATS = (
    (rb"\x1f\x8b", "compressed with gzip"),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (rb"\xfd7zXZ\x00", "compressed with xz"),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2"),
    (rb"PAR1\x15", "a Parquet file"),
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a zip archive or a workbook"),
    (rb"%PDF-|\{\\rtf", "a PDF or rich-text document"),
)
# Control characters that no editor, terminal or delimiter leaves in text.
_CONTROL = re.compile("[\x00\x02-\x08\x0e-\x19]")
_NO_CHARACTER = re.compile("[\ue000-\uf8ff\ufffd-\uffff]")


def encoding_of(head: bytes) -> str:
    """UTF-8, unless a file's first bytes show UTF-16 or UTF-32, or a byte-order mark."""
    marked = json.detect_encoding(head)
    if marked in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    sample = head[:200]
    if sample[1::2].count(0) > len(sample) / 4:
        return "utf-16-le"
    if sample[::2].count(0) > len(sample) / 4:
        return "utf-16-be"
    return "utf-8"


def binary_format(head: bytes) -> str | None:
    """What a file is, in words that follow "it is", if its first bytes show that it is not plain text."""
    for magic, kind in _BINARY_FORMATS:
        if re.match(magic, head):
            return kind
    encoding = encoding_of(head)
    text = head[:4096].decode(encoding, "replace")
    odd = len(_CONTROL.findall(text))
    if not encoding.startswith("utf-8"):  # nearly any two bytes are some character in UTF-16
        odd += len(_NO_CHARACTER.findall(text))
    return "not text" if odd > max(len(text) / 50, 2) else None


def clean_value(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip(BLANKS))


def clean_name(header: str) -> str:
    """A column's name as a field: `Speaker ID ` becomes `speaker_id`."""
    return "_".join(clean_value(header).lower().split())
