from hypothesis import given
from hypothesis import strategies as st

from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.cluster import parse_resources
from fluxsched.importers.ranks import Roster, keep_ranks
from tests.formats.fuzzing import QUICK
from tests.formats.samples import graph, groups, resources


def cluster(numbers):
    """Each host's hardware tells its number."""
    nodes = "".join(
        f'[[nodes]]\nhosts = "h{n}"\ncores = {n}\nproperties = ["p{n}"]\ncounts = {{ nic = {n} }}\n'
        for n in numbers
    )
    return parse_resources(nodes + "[levels.rack]\n" + "".join(f'r{n} = "h{n}"\n' for n in numbers))


@QUICK
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, unique=True), max_size=4))
def test_a_host_keeps_its_rank_and_its_hardware_through_any_edits(files):
    roster, ever = Roster(), {}
    for numbers in files:
        kept, roster = keep_ranks(cluster(numbers), roster)
        kept = parse_resource_set(kept.to_r())
        topology = read_scheduling(kept).topology
        assert len(kept.ranks) == len(numbers)
        for number in numbers:
            [rank] = kept.hosts.ranks(f"h{number}")
            assert ever.setdefault(number, rank) == rank
            assert [each.cores.bit_count() for each in kept.entries if rank in each.ranks] == [number]
            assert [each.stocks[0].size for ranks, each in topology.layouts if rank in ranks] == [number]
            assert list(kept.properties[f"p{number}"]) == groups(topology)["rack"][f"r{number}"] == [rank]
    assert len(set(ever.values())) == len(ever)


def test_fluxions_graph_follows_its_hosts():
    kept, roster = keep_ranks(
        resources("0-3", "0-3", "0-1", graph()), Roster.of([("0", "n3"), ("1", "gone")])
    )
    assert roster == Roster("0-4", "n3,gone,n[2,0-1]")
    assert groups(read_scheduling(kept).topology) == {"rack": {"rack0": [3, 4], "rack1": [0, 2]}}


def test_many_ranks_may_share_a_host():
    kept, _ = keep_ranks(resources("0-2", hosts="b,a,a"), Roster("0-1", "a,a"))
    assert kept.hosts.hostlist(kept.ranks) == "a,a,b"
