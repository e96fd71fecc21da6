"""What a run's site has beyond plain nodes, and the promises that come with each of those features."""

from collections import Counter

from pyroaring import BitMap

from fluxsched.core import POLICIES, STOPPED, AccountSettings, QueueSpec, Team, events, status
from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.topology import Device, Stock
from tests.simulation.checker import require

USERS = (1, 2, 3)
FEATURES = ("shares", "counts", "drained GPUs", "queues", "teams", "caps", "joining nodes")

_LICENCES = 3
_DEBUG_NODES = {1, 2}
_TEAM_OF = {1: "vision", 2: "speech", 3: "speech"}
_CAPS = {"core": 12, "gpu": 4}


class Site:
    def __init__(self, world):
        self.world = world
        self.chance = chance = world.chance
        share = chance.choice([0, 0.3, 0.3, 0.8])
        self.has = {feature for feature in FEATURES if chance.random() < share}
        world.seen.update(self.has)
        self.stocks = (Stock("licence", _LICENCES),) if "counts" in self.has else ()
        self.caps = _CAPS if "caps" in self.has else {}
        self.quota = 2 * world.nodes  # cores of each team: half of the machine
        self.fair_share = chance.random() < 0.2
        self.drained = set()  # the GPUs whose drain is surely in force
        self.terms = {}  # each job's user and `attributes.system`, as last asked for
        self.granted = {}  # each job's licences, cores, GPUs, and the cores that it cannot be made to give up

    # Settings

    def queues(self):
        if "queues" not in self.has:
            return ()
        debug = parse_constraint({"ranks": [",".join(map(str, _DEBUG_NODES))]})
        own = self.chance.choice([None, *POLICIES])
        return QueueSpec("batch"), QueueSpec("debug", debug, own, 2, self.chance.random() < 0.3, 30)

    def accounts(self):
        """At each call the teams have other weights, and may have a parent, but the same quotas of cores."""
        chance, teams = self.chance, ()
        if "teams" in self.has:
            parent = chance.choice(["", "lab"])
            teams = (Team("lab", quota=(("cores", 2000 * self.quota),)),) if parent else ()
            for name in ("vision", "speech"):
                users = tuple(user for user in USERS if _TEAM_OF[user] == name)
                quota = (("cores", 1000 * self.quota), *chance.choice([(), (("gpus", 2000),)]))
                teams += (Team(name, users, quota, (), chance.choice([1.0, 3.0]), parent),)
        caps = tuple((f"{kind}s", 1000 * most) for kind, most in self.caps.items())
        return AccountSettings(teams, caps, fair_share=self.fair_share, half_life=60.0)

    # Requests

    def extras(self, size):
        """The further attributes of a job, or of a whole gang."""
        chance, extras = self.chance, {}
        if "shares" in self.has and "gpus" in dict(size) and chance.random() < 0.7:
            extras["gpu_share"] = chance.choice([0.25, 0.5, 0.6])
        if "counts" in self.has and chance.random() < 0.3:
            extras["licence"] = chance.choice([1, 1, 2])
        if "queues" in self.has and chance.random() < 0.3:
            extras["queue"] = "debug"
        return tuple(extras.items())

    def drain_gpu(self):
        if "drained GPUs" in self.has:
            gpu = Device("gpu", str(self.chance.randrange(2)), self.chance.randrange(self.world.nodes // 2))
            if self.world.scheduler.tell(events.Drain((gpu,), "faulty")):
                self.drained.add(gpu)
            self.world.after(self.chance.expovariate(1 / 30), self._undrain, gpu)

    def _undrain(self, gpu):
        self.drained.discard(gpu)
        if not self.world.scheduler.tell(events.Undrain((gpu,))):
            self.world.after(1, self._undrain, gpu)

    # Promises

    def asked(self, job, user, system):
        self.terms[job] = user, system
        self.granted.pop(job, None)  # a job that is queued again holds nothing of its earlier run

    def gpu_share(self, job):
        return self.terms[job][1]["sched"].get("gpu_share", 1) if job in self.terms else 1

    def check_grant(self, grant, core, woken_later):
        """The core is as the turn left it. `woken_later` were still paused at the grant."""
        job, (user, system) = grant.id, self.terms[grant.id]
        entries = core.cluster.entries(grant.placement)
        for gpu in self.drained:
            given = any(gpu.rank in each.ranks and each.gpus >> int(gpu.id) & 1 for each in entries)
            require(not given, f"job {job} is granted the drained {gpu}")
        if system.get("queue") == "debug":
            require(grant.placement.ranks <= BitMap(_DEBUG_NODES), f"job {job} runs outside its queue")
            require(0 < grant.expiration <= grant.start + 30.001, f"job {job} outlasts its queue's limit")
        cores = sum(len(each.ranks) * each.cores.bit_count() for each in entries)
        gpus = sum(len(each.ranks) * each.gpus.bit_count() for each in entries) * self.gpu_share(job)
        licences = system["sched"].get("counts", {}).get("licence", 0)
        kept = 0 if "preemptible-after" in system else cores
        self.granted[job] = Counter(licence=licences, core=cores, gpu=gpus, kept=kept)

        def within(most, kind, users, what):
            jobs = [each for each in core.running if each in self.granted and self.terms[each][0] in users]
            if kind in ("core", "kept"):  # a paused job has lent its cores
                jobs = [each for each in jobs if status.state_of(core, each) not in STOPPED]
                jobs = [each for each in jobs if each not in woken_later]
            held = sum(self.granted[each][kind] for each in jobs) if self.granted[job][kind] else 0
            require(held <= most + 1e-9, f"job {job} takes {what} to {held} ({kind}), over {most}")

        within(_LICENCES, "licence", USERS, "the cluster")
        for kind, most in self.caps.items():
            within(most, kind, [user], "its user")
        if "teams" in self.has:
            within(
                self.quota, "kept", [each for each in USERS if _TEAM_OF[each] == _TEAM_OF[user]], "its team"
            )
