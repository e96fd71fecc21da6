"""The manager on a fake clock, with the test in the scheduler's place."""

import json

from msgspec import Raw

from fluxsched.api.schema.rpc import encode
from fluxsched.client import make_jobspec
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.manager.job_index import Saved
from fluxsched.manager.manager import Manager
from fluxsched.manager.peer import Peer
from fluxsched.manager.scaling import replace_lost
from fluxsched.manager.settings import ManagerSettings
from fluxsched.protocol.message import RESPONSE, STREAMING, Message, request


def resource_set(ranks="0-3", core="0-3", gpu="0-1", hosts=None, **more):
    lite = [{"rank": ranks, "children": {"core": core, "gpu": gpu}}]
    return {"version": 1, "execution": {"R_lite": lite, "nodelist": [hosts or f"n[{ranks}]"], **more}}


class Desk:
    def __init__(self, saved=None, inventory=None, reset=False, **settings):
        self.now = 1000.0
        resources = parse_resource_set(inventory or resource_set())
        self.manager = Manager(resources, ManagerSettings(**settings), saved or Saved(), self.now, reset)
        self.greeting = self.connect()

    def connect(self):
        self.peer = Peer(self.manager)
        return self.hear(
            request("resource.acquire", None, 1, STREAMING),
            request("job-manager.sched-hello", {"partial-ok": True}, 2, STREAMING),
            request("job-manager.sched-ready", {"mode": "unlimited"}, 3),
        )

    def sent(self):
        """What the scheduler is sent now: each topic, with its payload or its error number."""
        replace_lost(self.manager, self.now)
        return [
            (
                each.topic,
                each.aux if each.type == RESPONSE and each.aux else json.loads(each.payload or "null"),
            )
            for each in self.peer.settle(self.now)
        ]

    def told(self):
        return brief(self.sent())

    def hear(self, *messages):
        self.peer.receive(list(messages), self.now)
        return self.sent()

    def ask(self, method, **payload):
        return self.hear(request(f"job-manager.{method}", payload, 9))

    def verdict(self, job, kind, **more):
        return self.hear(verdict(job, kind, **more))

    def submit(self, user=1000, priority=16, **wanted):
        draft = self.manager.draft(Raw(encode(make_jobspec(**wanted))))
        return self.manager.submit([draft], user, priority, self.now)[0]

    def grant(self, job, ranks="0", core="0", gpu=""):
        end = job.record.duration and self.now + job.record.duration
        return self.verdict(job, 0, R=resource_set(ranks, core, gpu, starttime=self.now, expiration=end))

    def run(self, **wanted):
        job = self.submit(**wanted)
        job.has_holder = True
        self.sent()
        self.grant(job)
        return job

    def sleep(self, seconds):
        end = self.now + seconds
        while self.manager.index.wake_at <= end:
            self.now = max(self.now, self.manager.index.wake_at)
            self.manager.tick(self.now)
        self.now = end


def verdict(job, kind, **more):
    return Message(RESPONSE, "sched.alloc", encode({"id": job.record.id, "type": kind, **more}), aux=0)


def brief(sent):
    return [(topic.removeprefix("sched."), payload.get("id")) for topic, payload in sent]
