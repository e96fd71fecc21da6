import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.shape import parse_shape


def v(kind, count=1, *children, **keys):
    return {"type": kind, "count": count, **keys} | ({"with": list(children)} if children else {})


def slot(count, *children, label="default"):
    return v("slot", count, *children, label=label)


def memory(count):
    return v("memory", count, unit="GB")


RFC_46 = {
    "slot=4/node": [slot(4, v("node"))],
    "slot=3-30/node": [slot({"min": 3, "max": 30, "operator": "+", "operand": 1}, v("node"))],
    "slot=4{nodelevel}/node{-x}/socket=2+/core=4+": [
        slot(
            4,
            v("node", 1, v("socket", {"min": 2}, v("core", {"min": 4})), exclusive=False),
            label="nodelevel",
        )
    ],
    "slot=4{nodelevel}/node/socket=2/core=4": [
        slot(4, v("node", 1, v("socket", 2, v("core", 4))), label="nodelevel")
    ],
    "[cluster/slot=2{ib}/node/[memory=4{unit:GB};ib10g];switch/slot=2{bicore}/node/core=2]": [
        v("cluster", 1, slot(2, v("node", 1, memory(4), v("ib10g")), label="ib")),
        v("switch", 1, slot(2, v("node", 1, v("core", 2)), label="bicore")),
    ],
    "cluster=2/slot/node=1+{-x}/core=30": [
        v("cluster", 2, slot(1, v("node", {"min": 1}, v("core", 30), exclusive=False)))
    ],
    "switch=3/slot/node=1+{-x}/core": [
        v("switch", 3, slot(1, v("node", {"min": 1}, v("core"), exclusive=False)))
    ],
    "slot=4,9,16,25/node": [slot("4,9,16,25", v("node"))],
    "slot=10/core=2": [slot(10, v("core", 2))],
    "node/[slot=10{read-db}/[core;memory=4{unit:GB}];slot{db}/[core=6;memory=24{unit:GB}]]": [
        v(
            "node",
            1,
            slot(10, v("core"), memory(4), label="read-db"),
            slot(1, v("core", 6), memory(24), label="db"),
        )
    ],
    "slot=10/[memory=2+{unit:GB};core]": [slot(10, memory({"min": 2}), v("core"))],
    "slot=2{4GB-node}/node/memory=4+{unit:GB}": [slot(2, v("node", 1, memory({"min": 4})), label="4GB-node")],
    "slot/node": [slot(1, v("node"))],
}


@pytest.mark.parametrize(("text", "resources"), RFC_46.items(), ids=list(RFC_46))
def test_the_rfcs_examples(text, resources):
    assert parse_shape(text) == resources
    assert parse_jobspec({"resources": resources}).request.resources[0].type == resources[0]["type"]


@pytest.mark.parametrize(
    ("text", "vertex"),
    [
        ("numa{x}", v("numa", exclusive=True)),
        (" node = [2] { +x } ", v("node", 2, exclusive=True)),
        ("node=[2-8:2:*]{}", v("node", {"min": 2, "max": 8, "operator": "*", "operand": 2})),
        ("node=2+:2", v("node", {"min": 2, "operator": "+", "operand": 2})),
        (
            '"a/b"{"c d":"e;f",n:1.5,o:{-p,q:[1,two,null]}}',
            v("a/b", **{"c d": "e;f"}, n=1.5, o={"p": False, "q": [1, "two", None]}),
        ),
        ("slot{x,x}/core", slot(1, v("core"), label="x") | {"exclusive": True}),
    ],
)
def test_the_rest_of_the_grammar(text, vertex):
    assert parse_shape(text) == [vertex]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "expected a type of resource at column 1"),
        ("slot=2", "what the slot holds"),
        ("slot/core;gpu", "a list goes in"),
        ("slot/[core", "expected ; or ]"),
        ("slot=0/core", "bad count '0'"),
        ("[slot/core;slot/gpu]", "its own label"),
        ("node{count:2}", "count cannot be a key"),
        ("a/" * 1000, "nested"),
        ("a{b:" + "[" * 1000, "nested"),
        ("a" * 200_000, "at most"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_shape_says_why(text, words):
    with pytest.raises(FormatError, match=words):
        parse_shape(text)
