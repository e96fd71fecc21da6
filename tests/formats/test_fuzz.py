import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.count import parse_count
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.hostlist import parse_hostlist
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec
from fluxsched.formats.memory import parse_memory
from fluxsched.formats.requires import parse_requires
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.formats.shape import parse_shape
from tests.formats.fuzzing import QUICK, assert_read_or_refused
from tests.formats.samples import graph, raw_r
from tests.formats.test_treepool import RICH_KEY

SHAPE = 'node=2-8:2:*{x,label:"a"}/slot=2{s}/[core=1,3;memory=2+{unit:GB}]'
CONSTRAINT = {"or": [{"not": [{"properties": ["^a"]}]}, {"hostlist": ["n[0-1]"]}, {"ranks": ["1"]}]}
GANG = {
    "name": "g",
    "min": 2,
    "timeout": 1,
    "role": "a",
    "roles": {"a": {"min": 1, "max": 2}},
    "floor": {"memory": 1},
}
SCHED = {
    "gang": GANG,
    "memory": "1G",
    "within": "rack",
    "preempt": "pause",
    "hibernate": {"signal": 10, "grace": 1},
}
JOBSPEC = build_jobspec(
    parse_shape(SHAPE),
    60,
    ["flux", "start"],
    {"sched": SCHED, "constraints": CONSTRAINT, "queue": "q", "preemptible-after": 1},
)


def read_and_grant(raw):
    resources = parse_resource_set(raw)
    resources.to_r()
    if key := read_scheduling(resources):
        key.part(resources.entries)


CASES = {
    "idset": (parse_idset, "[0-3,7,10-12]"),
    "hostlist": (parse_hostlist, "a[01-03,7]-x,login"),
    "duration": (parse_duration, "0x1.8p3ms"),
    "count": (parse_count, "[2-64:2:*]"),
    "memory": (parse_memory, "1.5 GiB"),
    "shape": (parse_shape, SHAPE),
    "requires": (parse_requires, "not (a,b|-host:'n[1-2]') and rank:0"),
    "constraint": (parse_constraint, CONSTRAINT),
    "jobspec": (parse_jobspec, JOBSPEC),
    "jobspec text": (lambda text: parse_jobspec(text.encode()), json.dumps(JOBSPEC)),
    "R text": (lambda text: read_and_grant(text.encode()), json.dumps(raw_r(scheduling=RICH_KEY))),
    "TreePool": (read_and_grant, raw_r(scheduling=RICH_KEY, properties={"a": "0"}, nslots=1)),
    "JGF": (read_and_grant, raw_r("0-1", "0-1", "0-1", graph(2, 1, 1), "a,a", nslots=1)),
}


@pytest.mark.parametrize("name", CASES)
@QUICK
@given(st.data())
def test_only_format_errors_escape(name, data):
    assert_read_or_refused(*CASES[name], data)
