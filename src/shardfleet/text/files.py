"""Telling a text file from others, and tidying the cells that people type."""

import json
import re
import unicodedata

BLANKS = " \t\n\r\u00a0\u200b\ufeff"
_BINARY_FORMATS = (
    (rb"\x1f\x8b", "compressed with gzip"),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (rb"\xfd7zXZ\x00", "compressed with xz"),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2"),
    (rb"\x04\x22\x4d\x18", "compressed with lz4"),
    (rb"PK\x03\x04", "a zip archive or a workbook"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook or another Office file"),
    (rb"PAR1\x15", "a Parquet file"),
    (rb"%PDF-", "a PDF file"),
    (rb"(?s)(RIFF|RF64).{4}WAVE", "a WAV file"),
    (rb"fLaC[\x00\x80]", "a FLAC file"),
    (rb"ID3[\x02-\x04]\x00|\xff[\xfb\xf3\xf2]", "an MP3 file"),
    (rb"OggS\x00", "an Ogg file"),
    (rb"(?s)\x00.{3}ftyp", "an MP4 file"),
    (rb"\x89PNG", "a PNG image"),
    (rb"\xff\xd8\xff", "a JPEG image"),
    (rb"\x93NUMPY", "a NumPy array"),
    (rb"\{\\rtf", "rich text"),
    (rb"(?s).{257}ustar[\x00 ][0 ]", "a tar archive"),
)
_CONTROL = re.compile(
    "[\x00\x02-\x08\x0e-\x19]"
)  # those that no editor, terminal or delimiter leaves in text
_NO_CHARACTER = re.compile("[\ue000-\uf8ff\ufffd-\uffff]")


def encoding_of(head: bytes) -> str:
    """The encoding that a file's first bytes announce; UTF-8 when they announce none."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        return marked
    sample = head[:200]
    if sample[1::2].count(0) > len(sample) / 4:
        return "utf-16-le"
    if sample[::2].count(0) > len(sample) / 4:
        return "utf-16-be"
    return "utf-8"


def binary_format(head: bytes) -> str | None:
    """Words to follow "it is", for a file whose first bytes show that it is not plain text."""
    if kind := next((kind for magic, kind in _BINARY_FORMATS if re.match(magic, head)), None):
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
