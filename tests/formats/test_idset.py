import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import bits, format_idset, format_mask, parse_idset, parse_mask
from tests.formats.fuzzing import QUICK


@pytest.mark.parametrize("text", ["1,2,3,5,6,42", "1-3,5-6,42", "[1-3,5-6,42]"])
def test_the_rfcs_spellings(text):
    assert format_idset(parse_idset(text)) == "1-3,5-6,42"


@pytest.mark.parametrize(
    "text", ["01", "2,1", "1,1", "3-1", "1,", "-1", "1 ,2", "[1", "\u0661", "4294967295", "0-4000000000"]
)
def test_what_the_rfc_or_a_limit_forbids(text):
    with pytest.raises(FormatError):
        parse_idset(text)


def test_a_mask_has_a_largest_id():
    with pytest.raises(FormatError, match="65535"):
        parse_mask("65536")


@QUICK
@given(st.sets(st.integers(0, 40) | st.integers(65530, 65540) | st.integers(2**32 - 5, 2**32 - 2)))
def test_round_trip(ids):
    assert set(parse_idset(format_idset(BitMap(ids)))) == ids


@QUICK
@given(st.integers(0, 2**200))
def test_masks_agree_with_bitmaps(mask):
    assert format_mask(mask) == format_idset(BitMap(bits(mask)))
    assert parse_mask(format_mask(mask)) == mask
