import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fluxsched.formats.errors import FormatError
from fluxsched.formats.job_id import format_f58, parse_job_id


@pytest.mark.parametrize(
    "text",
    [
        "6731191091817518",
        "ƒuZZybuNNy",
        "fuZZybuNNy",
        "0x17e9fb8df16c2e",
        "0017.e9fb.8df1.6c2e",
        " ƒuZZybuNNy\n",
    ],
)
def test_the_forms_of_rfc_19(text):
    assert parse_job_id(text) == 6731191091817518


def test_the_other_examples_of_rfc_19():
    assert format_f58(6731191091817518) == "ƒuZZybuNNy"
    assert parse_job_id("0xedaf97d000000") == parse_job_id("000e.daf9.7d00.0000") == 0xEDAF97D000000
    for text in ("ƒZemgA8Bzf", "ƒ278oEf7zGf"):
        assert format_f58(parse_job_id(text)) == text
    assert parse_job_id("f000.0000.0000.0001") == 0xF000000000000001


@settings(derandomize=True, max_examples=50)
@given(st.integers(0, 2**64 - 1))
def test_f58_reads_back(number):
    assert parse_job_id(format_f58(number)) == number


@pytest.mark.parametrize("text", ["", "ƒ", "ƒ0", "fl", "-1", "1.5", "0x", "١", str(2**64), "ƒzzzzzzzzzzz"])  # noqa: RUF001
def test_what_is_no_id(text):
    with pytest.raises(FormatError, match="bad job id"):
        parse_job_id(text)


@pytest.mark.parametrize(
    ("text", "form"), [("acrobat-academy-academy--academy-academy-academy", "words"), ("\U0001f604", "emoji")]
)
def test_the_forms_that_are_not_read_are_named(text, form):
    with pytest.raises(FormatError, match=f"is in {form}.*flux job id"):
        parse_job_id(text)
