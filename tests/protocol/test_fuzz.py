"""Seeded damage to frames, messages and payloads. Nothing stops the conversation or spoils its self.core."""

import copy
import errno
import json
import random
import time
from contextlib import suppress

import msgspec
import pytest

from fluxsched.core import Settings
from fluxsched.formats.errors import FormatError
from fluxsched.journal.recorded import RecordedCore
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.message import REQUEST, RESPONSE, from_parts
from tests.protocol.scripted import GRANT, PAUSABLE, Talk, cores, jobspec, nodes, resource_set

ODD = [
    None, True, -1, 0, 1, 2, 0.5, 2**31, 2**63, 2**64, 10**30, 1e308, float("nan"), float("inf"),
    "", "0", "0-3", "x", "\0", "\ud800", "3-1", "0-4294967295", "node", "pause",
    [], [[]], [1, 1], {}, {"min": 1},
]  # fmt: skip
SYSTEM = {
    "constraints": {"and": [{"ranks": ["0-3"]}, {"not": [{"properties": ["a"]}]}]},
    "preemptible-after": 0,
    "queue": "q",
    "sched": {
        "gang": {"name": "g", "min": 1, "timeout": 5},
        "preempt": "hibernate",
        "hibernate": {"grace": 1},
    },
}
ALLOC = {"id": 50, "priority": 16, "userid": 5, "t_submit": 1.0, "jobspec": jobspec(nodes(1), **SYSTEM)}
PAYLOADS = [
    ("sched.alloc", ALLOC),
    ("sched.alloc", ALLOC | {"id": 51, "jobspec": jobspec(cores(2))}),
    ("sched.free", {"id": 50, "R": resource_set("3"), "final": False}),
    ("sched.free", {"id": 51, "final": True}),
    ("sched.cancel", {"id": 50}),
    ("sched.prioritize", {"jobs": [[50, 3], [2, 20]]}),
    ("sched.expiration", {"id": 1, "expiration": 2e6}),
    ("feasibility.check", {"jobspec": ALLOC["jobspec"]}),
    ("sched.resource-status", {}),
    ("resource.acquire", {"up": "0-3", "down": "2", "property-add": {"a": "1"}, "expiration": 2e6}),
]


class Tolerant(Talk):
    """Takes replies about jobs that it never knew, and journals as the daemon does."""

    fuzzing = False

    def __init__(self, broker, folder):
        super().__init__(broker)
        self.folder = folder
        self.errors |= dict.fromkeys(["job-manager.raise", "job-manager.kill"], errno.EINVAL)

    def make_core(self, inventory):
        return RecordedCore(Settings(), inventory, self.folder, time.time())

    def receive(self, message):
        assert b"the scheduler failed" not in (message.payload or b"")
        if message.type == RESPONSE and message.topic in ("sched.alloc", "sched.free"):
            assert not message.aux or message.tag
        if message.type == REQUEST or not self.fuzzing:
            super().receive(message)

    def state(self):
        return sorted(job.id for job in self.core.waiting), msgspec.structs.astuple(self.core.running[1])


def mutate(value, rng):
    value = copy.deepcopy(value)
    places, unseen = [], [value]
    while unseen:
        node = unseen.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            unseen += [node[key]] if isinstance(node[key], dict | list) else []
    if places:
        node, key = rng.choice(places)
        node[key] = rng.choice(ODD)
        if rng.random() < 0.1:
            del node[key]
    return value


def damage(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + data[at + rng.choice([0, 1, 1, 9]) :]


def send(talk, topic, body):
    if topic == "resource.acquire":
        talk.send(msgspec.structs.replace(talk.stream.reply(), payload=body))
    else:
        talk.tell(topic, body, tag=0 if topic in ("sched.alloc", "sched.free") else 7)


@pytest.fixture(params=[True, False], ids=["broker", "no broker"])
def busy(request, tmp_path):
    talk = Tolerant(request.param, tmp_path).start()
    talk.run(cores(6), **PAUSABLE | {"priority": 16})
    talk.waiting(nodes(4))
    talk.fuzzing = True
    yield talk
    talk.core.close()


@pytest.mark.parametrize("seed", range(4))
def test_odd_values_leave_sound_books_and_leak_nothing(busy, seed):
    rng = random.Random(seed)
    for _ in range(600):
        topic, payload = rng.choice(PAYLOADS)
        send(busy, topic, json.dumps(mutate(payload, rng)).encode())
        busy.settle(0.3)
        busy.core.flush()
    busy.update(**{"up": "0-3", "expiration": 0, "property-remove": {"a": "0-3"}})
    for job in list(busy.core.waiting):
        busy.cancel(job)
    for job in list(busy.core.running):
        busy.tell("sched.free", {"id": job, "final": True})
    busy.settle()
    busy.fuzzing = False
    assert busy.run(nodes(4)).verdict == GRANT


def test_text_that_is_not_json_changes_nothing(busy):
    rng, before = random.Random(1), busy.state()
    for _ in range(1500):
        topic, payload = rng.choice(PAYLOADS)
        body = damage(json.dumps(payload).encode(), rng)
        try:
            json.loads(body.decode(errors="replace"))
        except ValueError:
            send(busy, topic, body)
            assert busy.settle().state() == before


def test_damaged_frames_are_dropped_or_answered(busy):
    rng, before, delivered = random.Random(2), busy.state(), 0
    busy.tell("feasibility.check", {"jobspec": jobspec(cores(1))}, tag=7)
    busy.tell("sched.resource-status", None, tag=7)
    stream, busy.outbox = frame(busy.outbox), []
    for _ in range(1500):
        with suppress(FormatError):
            for parts in FrameReader().feed(damage(stream, rng)):
                if not isinstance(parts, FormatError):
                    busy.send(from_parts(parts))
                    delivered += 1
        assert busy.settle().state() == before
    assert delivered > 500


@pytest.mark.parametrize("seed", range(2))
def test_odd_records_at_hello_never_stop_the_start(seed, tmp_path):
    rng = random.Random(seed)
    for round_ in range(150):
        talk = Tolerant(False, tmp_path / str(round_))
        job = talk.new_job(jobspec(cores(2), **SYSTEM))
        r = resource_set("1-2", "0")
        r["execution"] |= {"starttime": 1.0, "expiration": 2e6}
        records = mutate({"r": r, "spec": job.spec, "freed": "", "priority": 1}, rng)
        talk.withhold("job-manager.sched-hello")
        job.verdict, talk.fuzzing = GRANT, True
        (hello,) = talk.start().withheld.pop("job-manager.sched-hello")
        names = {"r": "R", "spec": "jobspec", "freed": "free"}
        body = job.header | {names.get(name, name): value for name, value in records.items()}
        talk.send(msgspec.structs.replace(hello.reply(), payload=json.dumps(body).encode()))
        talk.send(hello.refuse(errno.ENODATA))
        talk.settle()
        talk.tell("sched.free", {"id": job.id, "final": True})
        talk.fuzzing = False
        talk.settle(1).run(nodes(4))
        talk.core.close()
