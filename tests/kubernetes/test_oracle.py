"""On random nodes, we bind a single pod exactly when kube-scheduler does.

Each trial is made twice, on nodes of its own. ORACLE_TRIALS sets how many there are.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.kubernetes.plane import container, lacking, node, pod, until
from tests.kubernetes.space import GPU, apart, message_of, near

TRIALS = int(os.environ.get("ORACLE_TRIALS", 60))
SCHEDULERS = ("fluxsched", "oracle")
AMOUNTS = {
    "cpu": (["900m", "2", "3500m"], ["100m", "400m", "0.5", "1", "1500m"]),
    "memory": (["2G", "2Gi", "3000Mi"], ["1", "500M", "1G", "1Gi"]),
    "ephemeral-storage": (["0", "2G", "2Gi"], ["1G", "1Gi"]),
    GPU: (["0", "1", "2", "2"], ["1"]),
    "amd.com/gpu": (["0", "1", "2", "2"], ["1"]),
    "rdma/hca": (["0", "1", "2", "2"], ["1"]),
}
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")


def some(random, chance, make):
    return [make() for _ in range(2) if random.random() < chance]


def random_requests(random):
    return {name: random.choice(asked) for name, (_, asked) in AMOUNTS.items() if random.random() < 0.25}


def random_pod(random, name, trial, **spec):
    def port():
        address = random.choice(["", "", "10.0.0.1", "10.0.0.2"])
        return {
            "containerPort": 80,
            "hostPort": 80,
            "protocol": random.choice(["TCP", "UDP"]),
            "hostIP": address,
        }

    spec["containers"] = [container(random_requests(random), ports=some(random, 0.3, port)[:1])]
    spec["initContainers"] = [
        container(random_requests(random), f"init-{at}", **random.choice([{}, {"restartPolicy": "Always"}]))
        for at in range(random.choice([0, 0, 1, 2]))
    ]
    spec["affinity"] = {}
    if random.random() < 0.3:
        key = random.choice(["kubernetes.io/hostname", "zone", "absent"])
        spec["affinity"] = apart({"app": random.choice("xy"), "trial": trial}, key)
    return pod(name, None, {"app": random.choice("xy"), "trial": trial}, **spec)


def random_trial(seed, scheduler):
    """Its nodes, the pods on them, and the pod to bind."""
    random, trial = Random(seed), f"{scheduler}-{seed}"

    def taint():
        return {
            "key": random.choice("kl"),
            "value": random.choice(["", "v"]),
            "effect": random.choice(EFFECTS),
        }

    def toleration():
        exists = [{"operator": "Exists"}, {"key": random.choice("kl"), "operator": "Exists"}]
        return random.choice([*exists, taint(), taint() | {"effect": ""}])

    def expression():
        operator = random.choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
        values = [] if "Exist" in operator else random.sample(["1", "2", "3"], 2 if "In" in operator else 1)
        return random.choice(["size", "size", "absent"]), operator, values

    nodes, residents = [], []
    for at in range(random.choice([1, 1, 2])):
        labels = {"trial": trial, "zone": f"{trial}-{random.choice('pq')}", "size": random.choice("123x")}
        spec = {"taints": some(random, 0.2, taint)[:1], "unschedulable": random.random() < 0.1}
        room = {name: random.choice(has) for name, (has, _) in AMOUNTS.items()}
        nodes.append(node(f"{trial}-{at}", labels, spec, pods=random.choice(["2", "9", "9"]), **room))
        residents += [
            random_pod(random, f"{trial}-{at}-{other}", trial, nodeName=f"{trial}-{at}", schedulerName=owner)
            for other, owner in enumerate(random.choices([scheduler, "other"], k=random.choice([0, 1, 2])))
        ]
    selector = {"trial": trial} | ({"size": random.choice("123")} if random.random() < 0.1 else {})
    tolerations = some(random, 0.3, toleration)
    wanted = random_pod(
        random, trial, trial, schedulerName=scheduler, nodeSelector=selector, tolerations=tolerations
    )
    if expressions := some(random, 0.2, expression):
        wanted["spec"]["affinity"] |= near(*expressions)
    return nodes, residents, [wanted]


@pytest.mark.skipif(bool(lacking("kube-scheduler")), reason=lacking("kube-scheduler"))
def test_we_bind_exactly_when_kube_scheduler_does(space):
    trials = [random_trial(seed, scheduler) for seed in range(TRIALS) for scheduler in SCHEDULERS]
    with ThreadPoolExecutor(4) as pool:
        for step, namespace in enumerate((None, space.name, space.name)):
            documents = [each for trial in trials for each in trial[step]]
            list(pool.map(space.plane.create, documents, [namespace] * len(documents)))

    def verdicts(scheduler):
        """Whether each pod was bound, once all have an answer."""
        listed = space.plane.call("GET", f"{space.pods}?fieldSelector=spec.schedulerName={scheduler}")[
            "items"
        ]
        named = {each["metadata"]["name"]: each for each in listed}
        pods = [named[f"{scheduler}-{seed}"] for seed in range(TRIALS)]
        answers = [(each["spec"].get("nodeName") and "bound") or message_of(each) for each in pods]
        return answers if all(answers) else None

    with space.plane.kube_scheduler("oracle"):
        theirs = until(lambda: verdicts("oracle"))

    def disagreements():
        pairs = enumerate(zip(until(lambda: verdicts("fluxsched")), theirs, strict=True))
        return [
            (seed, ours, other) for seed, (ours, other) in pairs if (ours == "bound") != (other == "bound")
        ]

    until(lambda: not disagreements(), disagreements)
    assert TRIALS / 5 < theirs.count("bound") < TRIALS * 4 / 5
