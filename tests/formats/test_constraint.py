import pytest

from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.errors import FormatError
from tests.formats.samples import resources

MACHINE = resources(properties={"ssd": "1-2", "huge": "3"})
SSD = {"properties": ["ssd"]}
FIRST_TWO = {"hostlist": ["n[0-1]"]}


@pytest.mark.parametrize(
    ("constraint", "ranks"),
    [
        (SSD, [1, 2]),
        ({"properties": ["^ssd"]}, [0, 3]),
        ({"not": [SSD]}, [0, 3]),
        ({"or": [SSD, {"properties": ["huge"]}]}, [1, 2, 3]),
        (FIRST_TWO, [0, 1]),
        ({"and": [FIRST_TWO, SSD]}, [1]),
        ({"not": [FIRST_TWO, SSD]}, [0, 2, 3]),
        ({"ranks": ["0", "3-9"]}, [0, 3]),
        ({}, [0, 1, 2, 3]),
        ({"or": []}, [0, 1, 2, 3]),
        ({"and": []}, [0, 1, 2, 3]),
        ({"not": []}, []),
    ],
)
def test_what_a_constraint_selects(constraint, ranks):
    assert (
        list(parse_constraint(constraint).select(MACHINE.ranks, MACHINE.properties, MACHINE.hosts)) == ranks
    )


def nested(depth):
    return {"not": [nested(depth - 1)]} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"colour": []}, "unknown"),
        ({"properties": "ssd"}, "takes a list"),
        ({"properties": ["a|b"]}, "is invalid"),
        ({"ranks": [0]}, "takes strings"),
        (nested(100), "nested"),
        ({"or": [{}] * 70_000}, "terms"),
        ({"hostlist": ["n[1-999999]"] * 2}, "hosts"),
    ],
)
def test_a_bad_constraint_says_why(constraint, words):
    with pytest.raises(FormatError, match=words):
        parse_constraint(constraint)
