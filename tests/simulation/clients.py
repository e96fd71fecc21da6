"""The users: what they submit, what they do to their jobs, and how well they behave as holders."""

from contextlib import suppress
from functools import cache

from msgspec import Raw

from fluxsched.api.schema.messages import Scale
from fluxsched.api.schema.rpc import ApiError, encode
from fluxsched.client import make_jobspec
from fluxsched.manager import scaling
from tests.simulation.checker import ENDED, require
from tests.simulation.site import USERS

_SIZES = (
    *[(("cores", cores),) for cores in (1, 1, 2, 4)],
    (("slots", 3), ("cores", 2)),
    (("gpus", 1),),
    (("slots", 2), ("gpus", 2)),
    (("nodes", 2), ("slots", 2)),
    *[(("nodes", nodes), ("exclusive", True)) for nodes in (1, 1, 2, 3)],
)
_IN_RACKS = (
    (("slots", 2), ("memory", "1500M")),
    (("nodes", 2), ("slots", 2), ("within", "rack")),
)
_ROLES = {"driver": {"min": 1, "max": 1}, "worker": {"min": 1, "max": 4}}


@cache
def jobspec(size, duration=0, preempt="", after=0, extras=(), gang="", least=0, role="", floor=0):
    size, system = dict(size), {}
    sched = {"within": size.pop("within")} if "within" in size else {}
    for name, value in extras:
        (system if name == "queue" else sched).update(
            {"counts": {name: value}} if name == "licence" else {name: value}
        )
    if preempt:
        system["preemptible-after"] = after
        sched |= {"preempt": preempt, "hibernate": {"grace": 5}}
    if gang:
        sched["gang"] = {"name": gang, "min": least, "timeout": 20}
        sched["gang"] |= {"role": role, "roles": _ROLES} if role else {}
        sched["gang"] |= {"floor": {"cores": floor}} if floor else {}
    return Raw(encode(make_jobspec(**size, duration=duration, system=system | {"sched": sched})))


class Clients:
    def __init__(self, world):
        self.world, self.chance = world, world.chance
        self.heard = {}  # the last that each job's holder has heard
        self.open_checks = 0
        self.modes = self.chance.choice([[""], ["", "cancel", "pause", "hibernate"], ["", "pause", "pause"]])
        self.sizes = self.chance.sample(_SIZES, 4) + list(_IN_RACKS if world.topology.levels else ())
        self.most_jobs = self.chance.choice([6, 10, 10, 15, 30])
        self.gang_share = self.chance.choice([0, 0.1, 0.4])

    def call(self, action, *arguments):
        """`action` takes the manager first. A refusal is an answer like any other."""
        process = self.world.manager
        if process.manager:
            with suppress(ApiError):
                action(process.manager, *arguments)
            process.settle()

    # Holders

    def hear(self, record, again=False):
        self.world.events += 1
        if record.state in ENDED:
            self.heard.pop(record.id, None)
            self.world.seen[record.state] += 1
            return
        news = (record.state, record.step, record.t_start, record.notice and record.notice.action)
        if self.heard.get(record.id) == news and not again:
            return
        self.heard[record.id] = news
        chance, deaf = self.chance, record.id % 13 == 0
        if record.state in ("pausing", "resuming") and news[3] != "end" and not deaf:
            self._react(chance.expovariate(2), "confirm", record.id, news)
        elif news[3] == "end" and not deaf:
            self._react(chance.expovariate(1), "release", record.id, news)
        elif record.state in ("running", "resuming"):
            self._react(chance.uniform(0, 1.1 * (record.duration or 30)), "release", record.id, news)

    def _react(self, delay, method, job_id, news):
        def react(manager):
            job = manager.index.jobs.get(job_id)
            if job and self.heard.get(job_id) == news and job.record.step == news[1]:
                getattr(manager, method)(job, self.world.now)

        self.world.after(delay, self.call, react)

    # Requests

    def submit(self, manager, flood=False):
        chance = self.chance
        if len(manager.index.jobs) > self.most_jobs and not flood:
            return
        size = chance.choice(self.sizes) if chance.random() < 0.98 else (("nodes", 99),)
        terms = chance.choice([0, 5, 20, 60]), chance.choice(self.modes), chance.choice([0, 0, 3])
        terms += (self.world.site.extras(size),)
        specs = [jobspec(size, *terms)]
        if chance.random() < self.gang_share:
            specs = self._gang(size, terms)
        user, priority = chance.choice(USERS), chance.choice([8, 16, 16, 16, 24])
        self.take(manager, specs, user, priority, hold=chance.random() < 0.01)

    def _gang(self, size, terms):
        chance = self.chance
        least, kind = chance.randint(2, 3), chance.choice(["plain", "plain", "roles", "floor"])
        name = f"{kind}{least}.{chance.randrange(4)}"
        count = least + chance.choice([-1, 0, 0, 0, 1])
        roles = ["driver"] + ["worker"] * (count - 1) if kind == "roles" else [""] * count
        return [
            jobspec(
                size if terms[3] else chance.choice([size, _SIZES[0]]),
                *terms,
                name,
                least,
                role,
                6 * (kind == "floor"),
            )
            for role in roles
        ]

    def take(self, manager, specs, user, priority=16, hold=False):
        drafts = [manager.draft(spec) for spec in specs]
        jobs = manager.submit(drafts, user, priority, self.world.now, hold=hold)
        for job in jobs:
            job.has_holder = job.record.id % 17 != 0
        return jobs

    def fill(self, manager, depth):
        """A deep queue, which is then kept deep."""
        self.most_jobs = depth
        for _ in range(depth):
            with suppress(ApiError):
                self.submit(manager)

    def flood(self, manager):
        """Many submits at once, most of which are cancelled while they cross their verdicts."""
        known = set(manager.index.jobs)
        for _ in range(self.chance.choice([20, 60, 60, 600])):
            self.world.events += 1
            with suppress(ApiError):
                self.submit(manager, flood=True)
        doomed = [job for job in manager.index.jobs if job not in known][3:]
        for first in range(0, len(doomed), 25):
            self.world.after(self.chance.expovariate(20), self.cancel, doomed[first : first + 25])

    def cancel(self, doomed):
        def cancel(manager):
            for job in filter(None, map(manager.index.jobs.get, doomed)):
                self.world.events += 1
                manager.dismiss(job, "cancel", "", self.world.now)

        self.call(cancel)

    def check(self, manager):
        def answered(why):
            self.open_checks -= 1
            require(self.open_checks >= 0, "a feasibility check is answered twice")

        if (peer := self.world.manager.peer) and peer.ready:
            self.open_checks += 1
            peer.check("feasibility.check", {"jobspec": jobspec(self.chance.choice(_SIZES))}, answered)

    def meddle(self, manager):
        if not manager.index.jobs:
            return
        chance, now = self.chance, self.world.now
        job = chance.choice(list(manager.index.jobs.values()))
        match chance.choice(["cancel", "cancel", "hold", "extend", "fail", "scale"]):
            case "cancel":
                manager.dismiss(job, "cancel", "", now)
            case "hold":
                manager.hold(job, not job.record.held)
            case "extend":
                manager.extend(job, 10, now)
            case "fail":
                manager.release(job, now, final=True, failed=True)
            case "scale" if job.record.gang:
                wish = Scale(job.record.gang, chance.randint(1, 4), job.record.role)
                scaling.scale(manager, job.record.user, wish, now, room=10)
