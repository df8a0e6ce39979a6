"""A file's bytes as lines of text, in the encoding that it was saved in."""

import codecs
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardfleet.spec.errors import UsageError
from shardfleet.tables import base
from shardfleet.tables.base import RowFile, Span
from shardfleet.tables.records import BadLine
from shardfleet.text.files import binary_format, encoding_of

HEAD_BYTES = 256 * 1024
STRAY_BYTE = re.compile("[\udc80-\udcff]")  # what stands for a byte that could not be decoded
_MOST_WORDS = 10_000
_WORD = re.compile(rb"[^\x00-\x3f]{1,64}")
_WESTERN = "cp1252"  # what Excel writes in western Europe and the Americas
_CODE_PAGES = (
    "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp932", "cp949",
    "gb18030", "big5", "koi8-r", "mac-roman", "cp850",
)  # fmt: skip
_WESTERN_ACCENTS = (
    "àâæçèéêëîïôùûüÿœ",  # French
    "äöüßé",  # German
    "áéíóúüñ",  # Spanish
    "áàâãçéêíóôõú",  # Portuguese
    "àèéìòóù",  # Italian
    "åæøäöéšž",  # Nordic
)
_MISSPELT = re.compile(
    r"[^\W\d_][\u00a1-\u00a9\u00af\u00b3\u00b9\u00bf\u201a][^\W\d_]"  # a sign between letters, as Polish gives
    r"|[à-ÿ]{3}|(?!(.)\1{3})[^\0-\x7f]{4}"  # a string of accents or signs, as another script gives
    r"|õ(?!e)|\ufffd"
)


class Lines:
    """A span's lines, with their line ends. `position` and `number` are those of the next one."""

    def __init__(self, text: io.TextIOWrapper, span: Span) -> None:
        self._text = text
        self._end = span.end
        self.position = span.start
        self.number = span.line
        self.flaw: BadLine | None = None  # of a line that has been given, until its reader clears this

    def __iter__(self) -> Iterator[str]:
        read = self._text.readline
        encoding = self._text.encoding
        errors = self._text.errors or "strict"
        is_narrow = not _is_wide(encoding)
        limit = base.MAX_LINE_CHARACTERS
        while self.position != self._end:
            line = read(limit)
            if not line:
                return
            if is_narrow and line.isascii():
                self.position += len(line)
            else:
                self.position += len(line.encode(encoding, errors))
                if STRAY_BYTE.search(line):
                    self.flaw = not_in_encoding(self.number, encoding)
                line = line.lstrip("\ufeff")  # joined files have one in the middle too
            if len(line) >= limit - 1 and line[-1] not in "\r\n":
                self.flaw = BadLine(self.number, f"it is over the limit of {limit:,} characters.", "")
                while line and line[-1] not in "\r\n":
                    line = read(limit)
                    self.position += len(line.encode(encoding, errors))
                line = "?\n"
            self.number += 1
            if line not in ("\x1a", ""):  # DOS tools end a file with Ctrl-Z
                yield line


def not_in_encoding(line: int, encoding: str) -> BadLine:
    return BadLine(
        line,
        f"it is not {encoding.upper()} like the rest of the file.",
        "Save the whole file as UTF-8, or give its `encoding` in [table].",
    )


def _is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


class TextFile:
    """A file read as text. Unless it has a byte-order mark or `stated` names an encoding, `limit` bytes decide that."""

    def __init__(self, file: RowFile, stated: str | None, limit: float = math.inf) -> None:
        self.file = file
        with file.stream() as stream:
            head = stream.read(HEAD_BYTES)
        if kind := binary_format(head):
            raise UsageError(
                f"{file.name} cannot be read as text: it is {kind}.",
                "Give it the suffix of what it is, or save it as CSV, JSON Lines or Parquet.",
            )
        self.encoding = _announced(head) or stated or _guessed(file, limit)
        self.head = codecs.getincrementaldecoder(self.encoding)("replace").decode(head).lstrip("\ufeff")
        self._is_all_in_head = len(head) < HEAD_BYTES

    def first_lines(self, count: int) -> list[str]:
        """Return up to `count` whole lines from the file's head."""
        lines = io.StringIO(self.head.removesuffix("\x1a"), newline="").readlines()
        if not self._is_all_in_head and len(lines) > 1:
            lines.pop()
        return lines[:count]

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[io.TextIOWrapper]:
        errors = "strict" if _is_wide(self.encoding) else "surrogateescape"
        try:
            with self.file.stream(start) as stream:
                yield io.TextIOWrapper(stream, self.encoding, errors, newline="")
        except UnicodeError as error:
            raise self.file.damaged(error) from None

    @contextmanager
    def lines(self, span: Span) -> Iterator[Lines]:
        with self.opened(span.start) as text:
            yield Lines(text, span)


def _announced(head: bytes) -> str | None:
    """Return the encoding that the head shows, as a codec that ignores byte-order marks and so can start anywhere."""
    encoding = encoding_of(head)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if head[0] == 0xFF else 'be'}"
    return None if encoding == "utf-8" else encoding.removesuffix("-sig")


def _accented_lines(file: RowFile, limit: float) -> Iterator[bytes]:
    """The lines that are not plain ASCII."""
    with file.stream() as stream:
        text = io.TextIOWrapper(stream, "latin-1", newline="")  # one character for each byte
        while limit > 0:
            block = text.read(HEAD_BYTES) + text.readline(base.MAX_LINE_CHARACTERS)
            if not block:
                return
            limit -= len(block)
            if not block.isascii():
                yield from (line for line in block.encode("latin-1").splitlines() if not line.isascii())


def _guessed(file: RowFile, limit: float) -> str:
    """Return UTF-8 if any accented line is valid in it, or else Windows-1252. Raises UsageError if neither fits."""
    words: dict[bytes, None] = {}
    for line in _accented_lines(file, limit):
        if not STRAY_BYTE.search(line.decode("utf-8", "surrogateescape")):
            return "utf-8"
        if len(words) < _MOST_WORDS:
            words |= dict.fromkeys(word for word in _WORD.findall(line) if not word.isascii())
    if not words:
        return "utf-8"
    likeliest = code_page_of(list(words))
    if likeliest != _WESTERN:
        raise UsageError(
            f"{file.name} is not UTF-8, and does not look like Windows-1252. It may be {likeliest}.",
            f'Save it as UTF-8, or give its encoding in [table], for example: encoding = "{likeliest}"',
        )
    return _WESTERN


def _is_western(word: bytes) -> bool:
    """Whether it could be a word of one western language, when it is read as Windows-1252."""
    text = word.decode(_WESTERN, "replace").lower()
    accents = {letter for letter in text if letter.isalpha() and not letter.isascii()} - set("µºª")
    return any(accents <= set(language) for language in _WESTERN_ACCENTS) and not _MISSPELT.search(text)


def code_page_of(words: Sequence[bytes]) -> str:
    """Guess the code page of distinct words that are not ASCII. chardet alone takes a little French for Russian."""
    if sum(map(_is_western, words)) > 0.9 * len(words):
        return _WESTERN
    import chardet

    sample = b" " + b" ".join(words)  # it would take a first word that begins with BM for a bitmap
    guess = chardet.detect(
        sample, include_encodings=_CODE_PAGES, no_match_encoding="cp1250", compat_names=False
    )
    likeliest = guess["encoding"] or "cp1250"
    reads_the_same = sample.decode(likeliest, "replace") == sample.decode(_WESTERN, "replace")
    return _WESTERN if reads_the_same else likeliest
