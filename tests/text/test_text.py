import pytest

from shardfleet.text.files import encoding_of


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["id\ncafé\n", "日本語.txt\nother.txt\n"])
def test_a_short_file_is_read_as_it_was_saved(text, encoding, mark):
    data = (mark + text).encode(encoding)
    assert data.decode(encoding_of(data)) == text


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_the_mark_of_utf_32_is_not_taken_for_that_of_utf_16(encoding):
    assert encoding_of("\ufeffid\n".encode(encoding)) == "utf-32"
