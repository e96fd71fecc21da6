"""Makes the embedded manager look like Flux: services, a KVS whose commits may fail, and no requeue."""

import base64
import errno
import json

from fluxsched.api.schema.rpc import encode
from fluxsched.protocol.kvs import job_key
from fluxsched.protocol.message import REQUEST, RESPONSE
from tests.simulation.checker import require

_HELLO = "job-manager.sched-hello"
_LISTED = ("id", "priority", "userid", "t_submit")


class Broker:
    def __init__(self, world):
        self.world = world
        self.kvs = {}
        self.has_job_info = world.chance.random() < 0.7
        self.commits_to_fail = 0
        self.connected()

    def connected(self):
        self.listed = None  # the jobs of the first hello that have not been freed since

    def upward(self, messages):
        """Answers what is the broker's, and returns the rest."""
        rest = []
        for message in messages:
            if message.type == REQUEST and (answers := self._serve(message)) is not None:
                self.world.to_scheduler.send(answers)
                continue
            if message.topic == "sched.alloc" and "R" in (verdict := json.loads(message.payload)):
                stored = self.kvs.get(job_key(verdict["id"], "R"))
                require(stored == verdict["R"], f"job {verdict['id']} is granted an R that is not in the KVS")
            rest.append(message)
        return rest

    def downward(self, messages):
        for message in messages:
            if message.topic == _HELLO and message.type == RESPONSE and not message.aux:
                job = json.loads(message.payload)
                self.kvs[job_key(job["id"], "jobspec")] = job["jobspec"]
                self.listed[job["id"]] = brief = {key: job[key] for key in _LISTED}
                message.payload = encode(brief)
            elif message.topic == "sched.free":
                self.listed.pop(json.loads(message.payload)["id"], None)
        return messages

    def _serve(self, message):
        match message.topic:
            case "service.add":
                return [message.reply()]
            case "job-manager.hibernate":
                return [message.refuse(errno.ENOSYS)]
            case "job-manager.sched-hello" if self.listed is None:
                self.listed = {}
            case "job-manager.sched-hello":
                return [*map(message.reply, self.listed.values()), message.refuse(errno.ENODATA)]
            case "kvs.commit":
                return [self._commit(message)]
            case "kvs.lookup":
                value = self.kvs[json.loads(message.payload)["key"]]
                return [message.reply({"val": {"data": encode(value)}})]
            case "job-info.lookup":
                return [self._inform(message) if self.has_job_info else message.refuse(errno.ENOSYS)]
        return None

    def _commit(self, message):
        if self.commits_to_fail:
            self.commits_to_fail -= 1
            self.world.seen["failed KVS commit"] += 1
            return message.refuse(errno.ENOSPC)
        for put in json.loads(message.payload)["ops"]:
            self.kvs[put["key"]] = put["dirent"] and json.loads(base64.b64decode(put["dirent"]["data"]))
        return message.reply({})

    def _inform(self, message):
        wish = json.loads(message.payload)
        if wish["keys"] == ["guest.exec.eventlog"]:
            return message.reply({"eventlog": "shell.start" if self.world.chance.random() < 0.7 else ""})
        return message.reply({key: self.kvs[job_key(wish["id"], key)] for key in wish["keys"]})
