"""Text from outside: files as editors save them, and strings on their way to a terminal."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence

from shardfleet.model.secret_names import is_secret_name, is_signature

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
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
MASK = "***"
_URL_QUERY = re.compile(
    r"""(https?:/[^\s?'"]*|://[^\s?'"]*(?=\?\w+=))\?[^\s'"]*[^\s'".,:)]""", re.IGNORECASE
)  # it may be a signature
_URL_PASSWORD = re.compile(r"(://[^:/@\s]*):[^\s,]+@")
_URL_TOKEN = re.compile(r"(https?://)[\w.~%-]{16,}@", re.IGNORECASE)  # in the place of a user
_PARAMETER = re.compile(r"""(?<=[?&])([\w.-]{1,64})=([^&\s'"]*[^&\s'".,:)])""")
_PASSWORD = re.compile(r"(password=|\b(?:Bearer|Authorization\W{1,4}(?:Basic|Token)) (?=\S{8}))[^&\s,'\"]+")
_UNGUESSABLE = re.compile(r"(?=.*\d)[\w%=+/~-]{24,}")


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


def printable(text: str) -> str:
    """Several lines that cannot steer a terminal."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """One line that cannot steer a terminal or pass for another line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\\n")


def _without_credentials(text: str) -> str:
    if "@" in text:
        text = _URL_TOKEN.sub(rf"\1{MASK}@", _URL_PASSWORD.sub(rf"\1:{MASK}@", text))
    return _PASSWORD.sub(rf"\1{MASK}", text)


def _is_secret(parameter: re.Match[str]) -> bool:
    name, value = parameter.groups()
    return is_signature(name) or is_secret_name(name) or bool(_UNGUESSABLE.fullmatch(value))


def has_password(text: str) -> bool:
    """Or a signature. A URL's query that plainly has none does not count, though `without_passwords` hides it."""
    return _without_credentials(text) != text or any(map(_is_secret, _PARAMETER.finditer(text)))


def without_passwords(text: str) -> str:
    text = _without_credentials(text)
    if "?" not in text and "&" not in text:
        return text
    text = _URL_QUERY.sub(rf"\1?{MASK}", text)
    # HTTP clients quote a request's path without its host.
    return _PARAMETER.sub(lambda found: f"{found[1]}={MASK}" if _is_secret(found) else found[0], text)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else ""


def some_of(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(one_line(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
