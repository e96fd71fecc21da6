"""Gangs, priorities, ports, cordons and a kill, all at once. CHURN_JOBS and CHURN_SEED vary it."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from random import Random

from tests.kubernetes.plane import Refusal, container, until
from tests.kubernetes.space import GPU, SETTINGS, apart, message_of

JOBS, SEED = int(os.environ.get("CHURN_JOBS", 16)), int(os.environ.get("CHURN_SEED", 0))
NODES, ROOM = "abcde", {"cpu": 4000, GPU: 4}


class Job:
    """With a controller that makes a new pod for each that has gone before its work was done."""

    def __init__(self, name, random):
        self.name, self.size, self.made, self.done = name, random.choice([1, 1, 2, 3, 4]), 0, False
        self.asks = {"cpu": random.choice([100, 700, 1900]), GPU: random.choice([0, 1, 2])}
        ports = [{"containerPort": 80, "hostPort": 80}] if random.random() < 0.2 else []
        self.spec = {"containers": [container(self.asks | {"cpu": f"{self.asks['cpu']}m"}, ports=ports)]}
        self.spec |= {"priorityClassName": random.choice(["", "", "spot", "high"])}
        self.spec |= {"affinity": apart({"job": name})} if random.random() < 0.2 else {}
        self.spec |= {"activeDeadlineSeconds": random.randint(60, 600)} if random.random() < 0.5 else {}

    def add_pod(self, space):
        self.made += 1
        space.add_member(f"{self.name}-{self.made}", self.name, marks={"job": self.name}, **self.spec)


def check_nodes(pods, jobs):
    used = defaultdict(Counter)
    for each in pods:
        if host := each["spec"].get("nodeName"):
            job = jobs[each["metadata"]["labels"]["job"]]
            used[host].update(job.asks)
            used[host].update(["port"] * len(job.spec["containers"][0]["ports"]))
            used[host].update([job.name] * ("affinity" in job.spec))
    for host, amounts in used.items():
        assert all(amount <= ROOM.get(name, 1) for name, amount in amounts.items()), (host, amounts)


def test_every_job_runs_whole_and_no_node_is_overcommitted(bare_space, priority_classes):
    space, plane, random = bare_space, bare_space.plane, Random(SEED)
    for name in NODES:
        space.add_node(name, cpu="4", **{GPU: "4"})
    coming = [Job(f"job{at}", random) for at in range(JOBS)]
    jobs = {job.name: job for job in coming}
    daemons = [plane.fluxsched(plane.account, config=SETTINGS)]
    until(lambda: "scheduling" in daemons[0].said(), daemons[0].said)

    def step():
        """Returns the pods that there are."""
        pods = space.listed()
        check_nodes(pods, jobs)
        by_job = defaultdict(list)
        for each in pods:
            if "deletionTimestamp" not in each["metadata"]:
                by_job[each["metadata"]["labels"]["job"]].append(each)
            elif random.random() < 0.5:
                with suppress(Refusal):
                    space.remove(each["metadata"]["name"])
        for job in (job for job in jobs.values() if job.made and not job.done):
            own = by_job[job.name]
            if sum("nodeName" in each["spec"] for each in own) == job.size and random.random() < 0.15:
                job.done = True
                for each in own:
                    space.plane.call("DELETE", f"{space.pods}/{each['metadata']['name']}")
            elif len(own) < job.size:
                job.add_pod(space)
        return pods

    while coming:
        job = coming.pop()
        space.add_group(job.name, minMember=job.size)
        job.add_pod(space)
        space.change_node(random.choice(NODES), spec={"unschedulable": random.random() < 0.2})
        step()
        if len(coming) % 30 == 8:
            print(daemons[-1].said())
            assert daemons[-1].stop() == -9
            daemons.append(plane.fluxsched(plane.account, config=SETTINGS))
            until(lambda: "leading" in daemons[-1].said(), daemons[-1].said)
    for name in NODES:
        space.change_node(name, spec={"unschedulable": False})

    def stuck():
        return daemons[-1].said(), [(each["metadata"]["name"], message_of(each)) for each in space.listed()]

    until(lambda: not step() and all(job.done for job in jobs.values()), stuck, 90 + JOBS)
    print(said := daemons[-1].said())
    assert daemons[-1].stop(15) == 0 and "Traceback" not in said and "refused" not in said
