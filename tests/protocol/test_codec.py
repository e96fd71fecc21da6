"""captured.jsonl is one conversation with a flux-core 0.88 broker: who sent each frame, and its bytes."""

import json
import sys
from pathlib import Path

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.protocol import framing
from fluxsched.protocol.conversation import Conversation
from fluxsched.protocol.decoding import salvage_id
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.message import NO_RESPONSE, REQUEST, RESPONSE, Message, from_parts, request, to_parts
from tests.protocol.scripted import ANNOTATE, Talk

LINES = Path(__file__).with_name("captured.jsonl").read_text().splitlines()
CAPTURED = [(sender, text.encode("latin-1")) for sender, text in map(json.loads, LINES)]
little_endian = pytest.mark.skipif(sys.byteorder != "little", reason="the magic is in host byte order")


def decode(data):
    return [from_parts(parts) for parts in FrameReader().feed(data)]


@little_endian
def test_real_frames_are_written_back_byte_for_byte():
    for _, data in CAPTURED:
        assert frame(decode(data)) == data


@little_endian
def test_real_frames_have_the_right_fields():
    messages = {each.topic: each for sender, data in CAPTURED if sender == "broker" for each in decode(data)}
    cancel, hello = messages["sched.cancel"], messages["job-manager.sched-hello"]
    assert (cancel.type, cancel.flags, cancel.tag, cancel.roles) == (REQUEST, NO_RESPONSE, 0, 5)
    assert (cancel.payload, len(cancel.routes)) == (b'{"id":24377294848}', 2)
    assert (hello.type, hello.aux, hello.payload, hello.routes) == (RESPONSE, 61, None, ())


@little_endian
@pytest.mark.parametrize("size", [1, 7, 8, 9, 255, 4096])
def test_a_stream_may_be_cut_anywhere(size):
    stream, reader = b"".join(data for _, data in CAPTURED), FrameReader()
    found = [parts for at in range(0, len(stream), size) for parts in reader.feed(stream[at : at + size])]
    assert frame(map(from_parts, found)) == stream


@little_endian
def test_the_scheduler_says_what_the_broker_accepted():
    now = 1798184309.0397  # of the one grant
    conversation, said, accepted = Conversation(Talk(), broker=True), [], []
    for sender, data in CAPTURED:
        (message,) = decode(data)
        if sender == "broker":
            conversation.receive([message], now)
            conversation.turn(now)
        elif b'"type":%d' % ANNOTATE not in (message.payload or b""):
            accepted.append(message)
        said += conversation.take()
    for message in said:
        message.user = 0
    assert said == accepted
    assert not conversation.core.running


@pytest.mark.parametrize("size", [0, 253, 254, 255, 70_000])
def test_parts_around_the_long_size(size):
    message = Message(REQUEST, "a.b", b"x" * size, 7, routes=(b"one", b"two"))
    assert decode(frame([message])) == [message]


@pytest.mark.parametrize("size", [3, 100, 5000])
def test_an_oversize_frame_is_skipped_without_being_kept(monkeypatch, size):
    monkeypatch.setattr(framing, "MAX_MESSAGE", 500)
    stream, reader = frame([request("a"), request("b", "x" * 2000), request("c")]), FrameReader()
    first, dropped, last = (
        e for at in range(0, len(stream), size) for e in reader.feed(stream[at : at + size])
    )
    assert (from_parts(first).topic, from_parts(last).topic) == ("a", "c")
    assert "over the limit of 500" in str(dropped)


def test_a_stream_of_something_else_is_lost():
    with pytest.raises(FormatError, match="not made of Flux frames"):
        FrameReader().feed(b"HTTP/1.1 400 Bad Request")


def test_malformed_parts_are_refused():
    *_, header = to_parts(request("a.b", {}))
    for parts in ([], [b"a.b"], [header], [b"a.b", header], [b"a.b", b"{}", b"\0" + header[1:]]):
        with pytest.raises(FormatError):
            from_parts(parts)


@pytest.mark.parametrize(
    ("payload", "job"),
    [
        (b'{"jobspec":{"id":1,"x":NaN},"id":2}', 2),
        (b'{"note":"\\"id\\":1,{","id" : 3,', 3),
        (b'{"id":1.5}', None),
        (b'{"id":"4"}', None),
        (b'[{"id":4}]', None),
        (b'{"a":' + b'"\\' * 200_000, None),
        (None, None),
    ],
    ids=range(7),
)
def test_only_a_top_level_id_is_salvaged(payload, job):
    assert salvage_id(payload) == job
