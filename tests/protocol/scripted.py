"""A scripted job manager, with or without a broker's services, and a conversation with it in memory."""

import base64
import errno
import json
from dataclasses import dataclass, field

from pyroaring import BitMap

from fluxsched.core import Core, Settings
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.job_id import format_f58
from fluxsched.protocol.conversation import Conversation
from fluxsched.protocol.message import NO_RESPONSE, REQUEST, Message

GRANT, ANNOTATE, DENY, CANCEL = range(4)
GUEST = 2
PAUSABLE = {"priority": 1, "preemptible-after": 0, "sched": {"preempt": "pause"}}
HIBERNATING = PAUSABLE | {"sched": {"preempt": "hibernate", "hibernate": {"signal": "USR2", "grace": 20}}}


def resource_set(ranks="0-3", cores="0-3", **more):
    lite = [{"rank": ranks, "children": {"core": cores}}]
    return {"version": 1, "execution": {"R_lite": lite, "nodelist": [f"n[{ranks}]"]}} | more


def cores(count):
    return {"type": "slot", "count": count, "label": "task", "with": [{"type": "core", "count": 1}]}


def nodes(count):
    return {"type": "node", "count": count, "exclusive": True, "with": [cores(1)]}


def jobspec(resources, **system):
    return {"version": 1, "resources": [resources], "attributes": {"system": {"duration": 600} | system}}


def ranks_of(r):
    return list(BitMap().union(*(parse_idset(each["rank"]) for each in r["execution"]["R_lite"])))


@dataclass
class Job:
    id: int
    spec: dict
    priority: int = 16
    verdict: int | None = None
    r: dict | None = None  # while it holds resources
    freed: str = ""
    note: str = ""
    annotations: list = field(default_factory=list)
    signals: list = field(default_factory=list)
    exceptions: list = field(default_factory=list)

    @property
    def header(self):
        return {"id": self.id, "priority": self.priority, "userid": 1000, "t_submit": float(self.id)}

    def key(self, name):
        return f"job.0000.0000.0000.{self.id:04x}.{name}"


class Manager:
    """It checks that each alloc has one final reply, and that a grant is in the KVS first."""

    def __init__(self, broker=True, inventory=None):
        self.broker = broker
        self.inventory = inventory or resource_set()
        self.jobs, self.kvs, self.answers = {}, {}, {}
        self.errors = {"job-manager.hibernate": errno.ENOSYS, "job-info.lookup": errno.ENOSYS}
        self.rank, self.queues, self.config, self.housekeeping = 0, [], {}, []
        self.withheld = {}  # by topic: requests that wait for `release`
        self.heard, self.modules, self.outbox = [], [], []
        self.eventlog = None
        self.held_jobs = 0
        self.first_news = {}
        self.ready = False

    def send(self, message):
        self.outbox.append(message)

    def tell(self, topic, payload, **fields):
        body = payload if isinstance(payload, bytes | None) else json.dumps(payload).encode()
        self.send(Message(REQUEST, topic, body, **{"routes": (b"job-manager",)} | fields))

    def ask(self, topic, payload=None, **fields):
        """Returns the list that the response will be in."""
        tag = len(self.answers) + 1
        self.answers[tag] = []
        self.tell(topic, payload, tag=tag, **fields)
        return self.answers[tag]

    def new_job(self, spec, priority=16):
        job = Job(len(self.jobs) + 1, spec, priority)
        self.jobs[job.id] = job
        self.kvs[job.key("jobspec")] = json.dumps(spec).encode()
        return job

    def submit(self, resources, priority=16, **system):
        job = self.new_job(jobspec(resources, **system), priority)
        if self.ready:
            self.alloc(job)
        return job

    def alloc(self, job, **fields):
        self.tell("sched.alloc", job.header | {"jobspec": job.spec}, **fields)

    def cancel(self, job):
        self.tell("sched.cancel", {"id": job.id}, flags=NO_RESPONSE)

    def free(self, job, ranks=None):
        if self.ready:  # Flux drops the others
            self.tell("sched.free", {"id": job.id, "R": resource_set(ranks or "0"), "final": not ranks})
        job.r, job.freed = (job.r, ranks) if ranks else (None, "")

    def update(self, **change):
        self.send(self.stream.reply(change))

    def shut_down(self):
        self.send(self.stream.refuse(errno.ECANCELED))

    def requests(self, topic):
        return [json.loads(each.payload or b"{}") for each in self.heard if each.topic == topic]

    def withhold(self, topic):
        self.withheld[topic] = []
        return self.withheld[topic]

    def release(self, topic):
        for message in self.withheld.pop(topic):
            self._serve(message)

    def receive(self, message):
        if message.type == REQUEST:
            self.heard.append(message)
            if message.topic in self.withheld:
                self.withheld[message.topic].append(message)
            else:
                self._serve(message)
        elif message.topic != "sched.alloc" or message.aux:
            assert message.tag, f"an error reply to {message.topic} stops Flux"
            self.answers[message.tag].append(message)
        else:
            self._alloc_reply(json.loads(message.payload))

    def _alloc_reply(self, reply):
        job = self.jobs[reply["id"]]
        assert job.verdict is None, f"a reply after the final one: {reply}"
        if "annotations" in reply:
            job.annotations.append(reply["annotations"]["sched"])
        if reply["type"] == GRANT:
            job.r = reply["R"]
            assert not self.broker or json.loads(self.kvs[job.key("R")]) == job.r
        if reply["type"] != ANNOTATE:
            job.verdict, job.note = reply["type"], reply.get("note", "")

    def _serve(self, message):
        payload = json.loads(message.payload or b"{}")
        if errnum := self.errors.get(message.topic):
            self.send(message.refuse(errnum))
            return
        assert self.broker or message.topic.startswith(("resource.", "job-manager.")), message.topic
        handler = getattr(self, "_" + message.topic.split(".")[1].replace("-", "_"))
        if (response := handler(message, payload)) is not False:
            self.send(response if isinstance(response, Message) else message.reply(response))

    def _add(self, message, payload):
        taken = any(payload["service"] in each["services"] for each in self.modules)
        return message.refuse(errno.EEXIST) if taken else None

    def _get(self, message, payload):
        return self.config if message.topic == "config.get" else {"value": str(self.rank)}

    def _stats_get(self, message, payload):
        return {"housekeeping": {"running": {format_f58(job.id): {} for job in self.housekeeping}}}

    def _wait(self, message, payload):
        pass

    def _queue_list(self, message, payload):
        return {"queues": self.queues}

    def _queue_status(self, message, payload):
        assert payload.get("name") in (self.queues or [None])
        stopped = payload.get("name") == "stopped"
        return {"start": self.ready and not stopped} | (
            {} if self.ready or stopped else {"blocked": "scheduler"}
        )

    def _list(self, message, payload):
        return {"mods": self.modules}

    def _remove(self, message, payload):
        self.modules = [each for each in self.modules if each["name"] != payload["name"]]

    def _acquire(self, message, payload):
        self.stream, self.ready = message, False
        up = ",".join(each["rank"] for each in self.inventory["execution"]["R_lite"][:1])
        return {"resources": self.inventory, "up": up} | self.first_news

    def _sched_hello(self, message, payload):
        assert payload == {"partial-ok": True}
        for job in self.jobs.values():
            if job.r:
                records = {} if self.broker else {"R": job.r, "jobspec": job.spec}
                self.send(message.reply(job.header | records | ({"free": job.freed} if job.freed else {})))
        return message.refuse(errno.ENODATA)

    def _sched_ready(self, message, payload):
        waiting = [job for job in self.jobs.values() if job.verdict is None]
        self.send(message.reply({"count": len(waiting) + self.held_jobs}))
        self.ready = True
        for job in waiting:
            self.alloc(job)
        return False

    def _commit(self, message, payload):
        for op in payload["ops"]:
            self.kvs[op["key"]] = op["dirent"] and base64.b64decode(op["dirent"]["data"])

    def _lookup(self, message, payload):
        if "key" in payload:
            value = self.kvs.get(payload["key"])
            found = value and {"val": {"data": base64.b64encode(value).decode()}}
        elif "R" in payload["keys"]:
            found = {"R": self.jobs[payload["id"]].r, "jobspec": self.jobs[payload["id"]].spec}
        else:
            found = self.eventlog and {"guest.exec.eventlog": self.eventlog}
        return found or message.refuse(errno.ENOENT)

    def _raise(self, message, payload):
        self.jobs[payload["id"]].exceptions.append(payload)

    def _kill(self, message, payload):
        self.jobs[payload["id"]].signals.append(payload["signum"])

    def _hibernate(self, message, payload):
        pass

    def _subscribe(self, message, payload):
        pass


class Talk(Manager):
    """The manager, a scheduler's host and a clock that moves only when told."""

    def __init__(self, broker=True, inventory=None):
        super().__init__(broker, inventory)
        self.now = 1_000_000.0
        self.notes, self.disk_works = {}, True

    def make_core(self, inventory):
        return Core(Settings(), inventory)

    def offer_accounts(self, accounts):
        pass

    def describe(self, resources, topology):
        return topology

    def recall(self):
        return dict(self.notes)

    def remember(self, notes):
        for note in notes if self.disk_works else ():
            self.notes[note.key] = note.value
            if note.value is None:
                del self.notes[note.key]
        return self.disk_works

    def decided(self, decisions):
        pass

    @property
    def core(self):
        return self.conversation.core

    def start(self, replace=False):
        self.ready, self.outbox = False, []
        self.conversation = self.begin(replace)
        return self.settle()

    def begin(self, replace):
        return Conversation(self, self.broker, replace)

    def settle(self, seconds=0):
        conversation, end = self.conversation, self.now + seconds
        for _ in range(10_000):
            messages, self.outbox = self.outbox, []
            conversation.receive(messages, self.now)
            conversation.turn(self.now)
            for message in conversation.take():
                self.receive(message)
            if not self.outbox and conversation.wake_at > self.now:
                if self.now >= end:
                    break
                self.now = min(end, conversation.wake_at)
        else:
            raise AssertionError("the conversation does not come to rest")
        if conversation.ready:
            self.core.check()
        return self

    def waiting(self, *args, **keys):
        job = self.submit(*args, **keys)
        self.settle()
        assert job.verdict is None, job
        return job

    def run(self, *args, **keys):
        job = self.submit(*args, **keys)
        self.settle()
        assert job.verdict == GRANT, job
        return job

    def call(self, topic, payload=None, **fields):
        answers = self.ask(topic, payload, **fields)
        self.settle()
        (answer,) = answers
        return answer
