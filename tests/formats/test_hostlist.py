import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError
from fluxsched.formats.hostlist import HostMap, compress_hosts, expand_hostlist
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
