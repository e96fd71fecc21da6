import gzip
import io

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.text import open_text, read_bytes, read_text

TEXT = "name,city\nJosé,Zürich\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending, pack):
    path = tmp_path / "file"
    path.write_bytes(pack(TEXT.replace("\n", ending).encode(encoding)))
    assert read_text(path) == TEXT


def test_a_stream_that_was_passed_in_stays_open():
    stream = io.BytesIO(gzip.compress(b"a\nb\n"))
    with open_text(stream) as text:
        assert list(text) == ["a\n", "b\n"]
    assert not stream.closed


def test_an_empty_file_is_empty():
    assert read_text(io.BytesIO()) == ""


@pytest.mark.parametrize("read", [read_text, read_bytes])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (gzip.compress(bytes(range(256)) * 3)[:-20], "cut short"),
        (b"\x1f\x8b" + b"rubbish" * 9, "damaged"),
        (gzip.compress(b"x" * 10**6), "larger than the limit"),
        (b"PK\x03\x04....", "packed with zip"),
        (b"BZh91AY&SY", "packed with bzip2"),
    ],
    ids=["cut", "damaged", "bomb", "zip", "bzip2"],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, read, content, words):
    path = tmp_path / "input"
    path.write_bytes(content)
    with pytest.raises(FormatError, match=f"{path}.*{words}"):
        read(path, 1000)


def test_a_missing_file_and_a_folder_are_errors(tmp_path):
    with pytest.raises(FormatError, match="No such file"):
        read_text(tmp_path / "none")
    with pytest.raises(FormatError, match="Is a directory"):
        read_text(tmp_path)
