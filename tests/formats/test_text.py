import gzip
import io

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.text import open_text, read_bytes, read_text
from tests.importers import samples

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "JobID|JobIDRaw|User|AllocCPUS|AllocTRES|JobName\n" + "1|1|ann|4|cpu=4,gres/gpu=1|café\n" * 9,
        '[[nodes]]\nhosts = "n[0-3]"\ncores\u00a0= 8  # \u201cfat\u201d\n',
        '<?xml version="1.0" encoding="UTF-8"?>\n<topology><info value="Zürich"/></topology>\n',
        samples.MATRIX,
        "#" * 71 + "\nJobID|AllocCPUS|AllocTRES|ReqTRES|NNodes|ReqCPUS\n1|2|cpu=1|cpu=1|1|1\n",
    ],
    ids=["sacct", "toml", "xml", "matrix", "banner"],
)
def test_tables_and_code_are_read_as_they_were_written(text, encoding):
    assert read_text(io.BytesIO(text.encode(encoding))) == text


@pytest.mark.parametrize("stray", [b"\xe9", b"\x81\xff"])
def test_a_stray_byte_spoils_no_more_than_the_accented_letters(stray):
    lines = read_text(io.BytesIO(b"id,user,cores\n1,Jos\xc3\xa9,4\n2,Ren" + stray + b",8\n")).splitlines()
    assert [line.split(",")[::2] for line in lines] == [["id", "cores"], ["1", "4"], ["2", "8"]]


@pytest.mark.parametrize(("encoding", "name"), [("utf-8", "José"), ("cp1252", "Jos\ufffd")])
def test_a_long_file_is_judged_by_its_start_and_read_to_its_end(encoding, name):
    text = "1,ann\n" * 200_000 + "2,José\n3,bob\n"
    assert read_text(io.BytesIO(text.encode(encoding))).splitlines()[-2:] == [f"2,{name}", "3,bob"]


@pytest.mark.parametrize("shift", range(3))
def test_a_character_across_the_end_of_the_sample_does_not_mislead(shift):
    text = "1,ann\n" * 170_000 + "x" * shift + "訓練" * 20_000
    assert read_text(io.BytesIO(text.encode())) == text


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
