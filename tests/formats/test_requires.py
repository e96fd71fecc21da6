import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.requires import parse_requires

A, B, C = ({"properties": [name]} for name in "abc")


@pytest.mark.parametrize(
    ("query", "constraint"),
    [
        ("a", A),
        ("a b,^c", {"properties": ["a", "b", "^c"]}),
        ("a|b||c", {"or": [A, B, C]}),
        ("a|b&c", {"or": [A, {"properties": ["b", "c"]}]}),
        ("(a or b) and c", {"and": [{"or": [A, B]}, C]}),
        ("(a|-b)&&c", {"and": [{"or": [A, {"not": [B]}]}, C]}),
        ("not (a|b) c", {"and": [{"not": [{"or": [A, B]}]}, C]}),
        ("-host:n[1-2,5] rank:0-3", {"and": [{"not": [{"hostlist": ["n[1-2,5]"]}]}, {"ranks": ["0-3"]}]}),
        ("properties:'a b' notable", {"properties": ["a b", "notable"]}),
    ],
)
def test_queries(query, constraint):
    assert parse_requires(query) == constraint


@pytest.mark.parametrize(
    "query",
    ["", "a|", "&a", "(a", "a)", "-(a|b)", "host:", "'a", "colour:red", "rank:x", "(" * 999, "not " * 999],
)
def test_a_bad_query_is_refused(query):
    with pytest.raises(FormatError, match="bad constraint query"):
        parse_requires(query)
