import msgspec
import pytest
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.resource_set import parse_resource_set
from tests.formats.samples import entry, raw_r, resources, tree


def test_round_trip():
    keys = {"properties": {"ssd": "19"}, "starttime": 5.0, "expiration": 9.5, "nslots": 32}
    raw = raw_r("19-22", "0-47", "0-7", tree("19-22"), "node[186-189]", **keys)
    assert msgspec.to_builtins(parse_resource_set(msgspec.json.encode(raw)).to_r()) == raw


def test_a_rank_that_is_listed_twice_has_both_sets_of_ids():
    raw = raw_r("0-1", "0", "")
    raw["execution"]["R_lite"].append({"rank": "1", "children": {"core": "1", "gpu": "0"}})
    assert parse_resource_set(raw).entries == [entry("0", "0"), entry("1", "0-1", "0")]


def test_a_subset_keeps_its_hosts_and_properties():
    execution = resources(properties={"a": "0-1", "b": "3"}).subset(BitMap([1, 2])).to_r().execution
    assert (execution.nodelist, execution.properties) == (["n[1-2]"], {"a": "1"})


def with_nested_lists(depth):
    """Valid JSON, so that depth is its only fault wherever this Python's decoder gives up."""
    text = msgspec.json.encode(raw_r() | {"scheduling": {"a": "@"}})
    return text.replace(b'"@"', b"[" * depth + b"]" * depth)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (raw_r() | {"version": 2}, "version"),
        (raw_r(hosts="n[0-1]"), "names 2 hosts"),
        (raw_r(cores="a"), "bad idset"),
        (raw_r(properties={"a!": "0"}), "a! is invalid"),
        (raw_r(expiration=-1), "expiration"),
        (b"{", "truncated"),
        (with_nested_lists(200_000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_r_says_why(source, words):
    with pytest.raises(FormatError, match=words):
        parse_resource_set(source)
