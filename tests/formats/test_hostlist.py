import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.errors import FormatError
from fluxsched.formats.hostlist import HostMap, compress_hosts, expand_hostlist
from fluxsched.formats.targets import NoSuchTarget, select_targets
from tests.formats.fuzzing import QUICK

NAMES = st.builds(
    "{}{}".format, st.sampled_from(["n", "a-1x", ""]), st.text("019", min_size=1, max_size=3)
) | st.just("login")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("foox,fooy,fooz", "foox,fooy,fooz"),
        ("[1-3,5-6]", "1,2,3,5,6"),
        ("foo[1-5]", "foo1,foo2,foo3,foo4,foo5"),
        ("foo[0-4]-eth2", "foo0-eth2,foo1-eth2,foo2-eth2,foo3-eth2,foo4-eth2"),
        ("foo1,foo1,foo1", "foo1,foo1,foo1"),
        ("[00-02]", "00,01,02"),
        ("[00-2]", "00,01,02"),
        ("foo[1,1,2,1]", "foo1,foo1,foo2,foo1"),
    ],
)
def test_the_rfcs_vectors(text, names):
    assert ",".join(expand_hostlist(text)) == names


@pytest.mark.parametrize("text", ["a[", "a[]", "a[2-1]", "a[x]", "a b", "a]", "a[0-99999999999]"])
def test_a_bad_hostlist_is_refused(text):
    with pytest.raises(FormatError):
        expand_hostlist(text)


@QUICK
@given(st.lists(NAMES))
def test_round_trip(names):
    assert expand_hostlist(compress_hosts(names)) == names


@QUICK
@given(st.dictionaries(st.integers(0, 12), NAMES), st.sets(st.integers(0, 12)))
def test_a_host_map_names_any_of_its_ranks(names, wanted):
    hosts = HostMap(BitMap(names), [compress_hosts(names[rank] for rank in sorted(names))])
    ranks = BitMap(wanted & names.keys())
    chosen = [names[rank] for rank in ranks]
    assert expand_hostlist(hosts.hostlist(ranks)) == chosen
    assert set(hosts.ranks(hosts.hostlist(ranks))) == {rank for rank in names if names[rank] in chosen}


@QUICK
@given(st.lists(st.dictionaries(st.integers(0, 12), NAMES), max_size=4))
def test_hosts_join_a_map_and_are_renamed(steps):
    hosts, names = HostMap(BitMap(range(3, 9)), ["n[3-8]"]), {rank: f"n{rank}" for rank in range(3, 9)}
    for step in steps:
        hosts.add(BitMap(step), [compress_hosts(step[rank] for rank in sorted(step))])
        before, names = names, names | step
        assert {rank: hosts.name(rank) for rank in names} == names
        for name in {*before.values(), *names.values()}:
            assert set(hosts.ranks(name)) == {rank for rank in names if names[rank] == name}


@pytest.mark.parametrize(
    ("machine", "asked", "chosen"),
    [
        ("n01,n5,n05", "n[01,5]", "n01,n5"),
        ("n01,n5,n05", "n[5,01]", "n01,n5"),
        ("n001,n02,n3", "n[001,02,3]", "n001,n02,n3"),
        ("n01,n05", "n[01,5]", "n01,n05"),
        ("n9,n010,n10,n10x,m10", "n[0-99999]", "n9,n10"),
        ("a1-b,a2-c,a03-b", "a[0-99999]-b", "a1-b"),
    ],
)
def test_each_id_keeps_its_own_padding_where_the_machine_has_that_host(machine, asked, chosen):
    hosts = HostMap(BitMap(range(machine.count(",") + 1)), [machine])
    assert ",".join(map(hosts.name, hosts.ranks(asked))) == chosen


def test_a_wide_request_costs_no_more_than_its_text():
    ranks = BitMap(range(4))
    hosts = HostMap(ranks, ["n[0-3]"])
    wide = "a" * 200 + "[0-1048575]"
    tracemalloc.start()
    try:
        with pytest.raises(NoSuchTarget, match="aaaa"):
            select_targets(wide, ranks, hosts)
        assert not parse_constraint({"hostlist": [wide]}).select(ranks, {}, hosts)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert parse_constraint({"ranks": ["2-16777215"] * 1000}).select(ranks, {}, hosts) == BitMap([2, 3])
    for refused in (
        lambda text: select_targets(text, ranks, hosts),
        lambda text: parse_constraint({"hostlist": [text]}),
    ):
        with pytest.raises(FormatError, match=r"more than 65,?536"):
            refused("n0," * 70_000)
    with pytest.raises(NoSuchTarget, match="'4-9,4000000000'"):
        select_targets("2-9,4000000000", ranks, hosts)
    with pytest.raises(FormatError, match="at most 255 characters"):
        hosts.ranks("a" * 256)
