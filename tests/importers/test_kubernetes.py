import io
import json
from fractions import Fraction

import pytest
import yaml

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.request import Floor, GangTerms, Role
from fluxsched.importers.kubernetes.quantities import parse_quantity
from fluxsched.importers.submission import read_submission
from tests.formats.samples import resources
from tests.importers.samples import container, manifest, pod_set, pod_template, train_job, volcano_job


def read(*texts):
    return read_submission([io.BytesIO(text.encode()) for text in texts])


def submit(*documents):
    return read(yaml.safe_dump_all(documents))


def asks(submission):
    return [parse_jobspec(jobspec) for jobspec in submission.jobspecs]


def size(ask):
    return {child.type: child.count.min for child in ask.request.resources[0].children}


def pod(*containers, others=(), **spec):
    [ask] = asks(submit(manifest("Pod", "p", pod_template(*containers, **spec)["spec"]), *others))
    return ask


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("500m", "1/2"),
        (0.1, "1/10"),
        ("1.5Gi", 3 * 2**29),
        ("1G", 10**9),
        ("12e3", 12000),
        ("1E", 10**18),
        ("2k", 2000),
    ],
)
def test_quantities(text, value):
    assert parse_quantity(text) == Fraction(value)


@pytest.mark.parametrize("text", ["", "-1", "1GB", "1K", "1e999999", "9Ei", True, [1]])
def test_a_bad_quantity_is_refused(text):
    with pytest.raises(FormatError, match="bad quantity"):
        parse_quantity(text)


def test_every_pod_set_of_a_train_job_counts():
    submission = submit(*train_job(trainer={"numNodes": 30}, activeDeadlineSeconds=600))
    [totals] = submission.gangs
    assert (totals.min_member, totals.cpus, len(submission.jobspecs)) == (32, 32, 32)
    assert "minMember 32, 32 CPUs" in str(totals)
    roles = (Role("dataset", 1, 1), Role("model", 1, 1), Role("node", 30, 30))
    assert {(ask.gang, ask.duration) for ask in asks(submission)} == {
        (GangTerms("train", 32, 120, roles), 600)
    }


def test_resources_per_node_are_merged_into_the_trainer():
    limits = {"limits": {"amd.com/gpu": 8, "memory": "1G"}}
    members = asks(submit(*train_job(trainer={"resourcesPerNode": limits})))
    assert len(members) == 102
    assert (size(members[0]), size(members[-1])) == ({"core": 1}, {"core": 1, "gpu": 8, "memory": 954})


@pytest.mark.parametrize(("as_node", "workers"), [(True, 3), (False, 4)])
def test_an_mpi_launcher_may_be_one_of_the_nodes(as_node, workers):
    policy = {"mpi": {"runLauncherAsNode": as_node}}
    members = asks(
        submit(*train_job([pod_set("launcher", "trainer"), pod_set("node")], policy, trainer={"numNodes": 4}))
    )
    assert [ask.role for ask in members] == ["launcher"] + ["node"] * workers


SELECTOR = {"nodeSelector": {"disk": "ssd"}}
PATCH = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": SELECTOR}}}}]}


@pytest.mark.parametrize(
    "patch",
    [
        {"runtimePatches": [{"manager": "m", "trainingRuntimeSpec": {"template": {"spec": PATCH}}}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": SELECTOR}]},
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **SELECTOR}]},
    ],
)
def test_a_train_job_patches_its_runtime(patch):
    members = asks(submit(*train_job(trainer={"numNodes": 1}, **patch)))
    assert [ask.request.constraint and ask.request.constraint.values for ask in members] == [
        None,
        None,
        ("disk=ssd",),
    ]


@pytest.mark.parametrize(
    ("spec", "least", "roles", "cpus"),
    [({}, 3, (1, 2), 3), ({"minAvailable": 4}, 4, (1, 2), 3.5), ({"minAvailable": 2}, 2, (0, 0), 2.5)],
)
def test_a_volcano_jobs_tasks_are_roles(spec, least, roles, cpus):
    submission = submit(volcano_job(**spec))
    expected = GangTerms("tf", least, roles=(Role("ps", roles[0], 1), Role("worker", roles[1], 4)))
    assert [ask.gang for ask in asks(submission)] == [expected] * 5
    assert submission.gangs[0].cpus == cpus


@pytest.mark.parametrize(
    ("wish", "level"),
    [
        ({"mode": "soft"}, ""),
        ({"mode": "hard"}, ""),
        ({"highestTierAllowed": 2}, "switch2"),
        ({"highestTierName": "rack"}, "rack"),
    ],
)
def test_a_hard_network_topology_keeps_a_gang_in_one_group(wish, level):
    assert asks(submit(volcano_job(networkTopology=wish)))[0].gang.within == level


def test_a_pod_group_takes_the_pods_of_a_list_in_another_file():
    group = manifest("PodGroup", "g", {"minMember": 3, "scheduleTimeoutSeconds": 10}, namespace="team")
    template = pod_template() | {"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}}
    items = [
        manifest("ReplicaSet", "a", {"replicas": 4, "template": template}, namespace="team"),
        manifest("Service", "s", {}),
    ]
    members = asks(read(yaml.safe_dump(group), json.dumps({"kind": "List", "items": items}, indent="\t")))
    assert [ask.gang for ask in members] == [GangTerms("team/g", 3, 10)] * 4


def test_sparks_driver_brings_a_floor_for_its_executors():
    group = manifest("PodGroup", "spark", {"minMember": 1, "minResources": {"cpu": "4500m", "memory": "3Gi"}})
    marks = {"annotations": {"scheduling.k8s.io/group-name": "spark"}, "labels": {"spark-role": "driver"}}
    submission = submit(group, manifest("Pod", "driver", pod_template()["spec"], **marks))
    [driver] = asks(submission)
    assert (driver.role, driver.gang.floor, submission.gangs[0].cpus) == ("driver", Floor(5, 0, 3072), 4.5)


def test_fractions_are_summed_and_then_rounded_up():
    assert size(pod(container(cpu="600m"), container(cpu=0.4))) == {"core": 1}
    assert size(pod(container(cpu="600m"), container(cpu="401m"))) == {"core": 2}
    assert size(pod(container())) == {"core": 1}


def test_init_containers_run_one_at_a_time_beside_earlier_sidecars():
    sidecar = container(cpu=1, memory="1Gi") | {"restartPolicy": "Always"}
    inits = [container(cpu=5), sidecar, container(cpu=5)]
    assert size(pod(container(cpu=2, memory="2Gi"), initContainers=inits)) == {"core": 6, "memory": 3072}


def test_a_pods_own_requests_replace_its_containers():
    assert size(pod(container(cpu=1), resources={"requests": {"cpu": 3}})) == {"core": 3}


def test_a_limit_range_fills_in_only_what_neither_requests_nor_limits_say():
    limits = [{"type": "Container", "defaultRequest": {"cpu": 2}, "default": {"cpu": 4, "memory": "1Gi"}}]
    ranges = [manifest("LimitRange", "l", {"limits": limits})]
    assert size(pod(container(), {"resources": {"limits": {"cpu": 3}}}, others=ranges)) == {
        "core": 5,
        "memory": 2048,
    }
    elsewhere = [manifest("LimitRange", "l", {"limits": limits}, namespace="other")]
    assert size(pod(container(), others=elsewhere)) == {"core": 1}
    with pytest.raises(FormatError, match="more 'cpu' than its limit"):
        pod(container(cpu=5), others=ranges)


def test_a_runtime_class_adds_its_overhead_and_selector():
    kata = manifest("RuntimeClass", "kata", {}) | {
        "overhead": {"podFixed": {"cpu": "250m"}},
        "scheduling": SELECTOR,
    }
    ask = pod(runtimeClassName="kata", others=[kata])
    assert (size(ask), ask.request.constraint.values) == ({"core": 2}, ("disk=ssd",))


def required(*terms):
    terms = [
        {"matchExpressions": [{"key": "disk", "operator": op, "values": values}]} for op, values in terms
    ]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


@pytest.mark.parametrize(
    ("requests", "spec", "ranks"),
    [
        ({"nvidia.com/gpu": 1}, {}, [0, 2, 3]),
        ({"amd.com/gpu": 1}, {}, [1, 2, 3]),
        ({}, {"nodeName": "n2"}, [2]),
        ({}, {"nodeSelector": {"disk": "ssd", "kubernetes.io/os": "linux", "fast": True}}, [1]),
        ({}, {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H100-PCIe"}}, [0]),
        ({}, {"affinity": required(("NotIn", ["ssd", "tape"]))}, [3]),
        ({}, {"affinity": required(("In", ["tape"]), ("In", ["ssd"]))}, [0, 1, 2]),
    ],
)
def test_where_a_pod_may_go(requests, spec, ranks):
    properties = {
        "nvidia": "0",
        "h100-pcie": "0",
        "amd": "1",
        "disk=ssd": "0-1",
        "disk=tape": "2",
        "fast": "1-2",
    }
    machine = resources(properties=properties)
    constraint = pod(container(**requests), **spec).request.constraint
    assert list(constraint.select(machine.ranks, machine.properties, machine.hosts)) == ranks


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"affinity": {"podAntiAffinity": {"a": 1}}}, "affinity.podAntiAffinity"),
        ({"topologySpreadConstraints": [{}]}, "topologySpreadConstraints"),
        ({"resourceClaims": [{}]}, "resourceClaims"),
        ({"affinity": required(("Gt", ["1"]))}, "operator 'Gt'"),
        ({"runtimeClassName": "kata"}, "RuntimeClass 'kata' is not in the files"),
        ({"initContainers": [{"ports": [{"hostPort": 80}], "restartPolicy": "Always"}]}, "hostPort"),
        ({"initContainers": [container(**{"rdma/hca": 1})]}, "rdma/hca"),
        ({"initContainers": [container(**{"nvidia.com/gpu": 0.5})]}, "whole number"),
    ],
)
def test_what_is_not_supported_is_named(spec, words):
    with pytest.raises(FormatError, match=f"Pod 'p': .*{words}"):
        pod(**spec)


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        (train_job()[:1], "TrainingRuntime 'torch'"),
        (train_job()[1:], "no pods"),
        (train_job(trainer={"numNodes": 10**9}), "at most 65,536 pods"),
        ([volcano_job(minAvailable=6)], "have 5 replicas"),
        ([manifest("PodGroup", "g", {"minMember": 2})], "no pod names it"),
        ([manifest("PyTorchJob", "g", {})], "kind 'PyTorchJob'"),
    ],
)
def test_manifests_that_cannot_run_say_why(documents, words):
    with pytest.raises(FormatError, match=words):
        submit(*documents)


@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump])
def test_a_jobspec_is_passed_through(write):
    jobspec = build_jobspec(build_resources(2), system={"queue": None})
    submission = read(write(jobspec))
    assert (submission.jobspecs, submission.gangs) == ([jobspec], [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases repeat",
        ),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "aliases",
        ),
        ("&a [*a]", "its own anchor"),
        ("a: " + "[" * 100_000, "nest"),
        ("[" * 100_000, "nested"),
        ("a: " + "1:" * 100_000 + "1", "digits"),
        ("a: !!python/name:os.getcwd", "bad YAML on line 1"),
        ("a: b\n c: d", "bad YAML on line 2"),
        ("# nothing", "empty"),
        ("a: b", "neither a jobspec"),
    ],
    ids=lambda text: text[:14],
)
def test_bad_or_hostile_yaml_is_refused(text, words):
    with pytest.raises(FormatError, match=words):
        read(text)


def deployment(marks=None, **metadata):
    return manifest("Deployment", "d", {"template": pod_template() | {"metadata": marks or {}}}, **metadata)


APART = {"annotations": {"volcano.sh/task-topology-anti-affinity": "worker"}}


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([deployment(annotations={"scheduling.volcano.sh/group-min-member": "2"})], "group-min-member"),
        ([deployment({"labels": {"pod-group.scheduling.x-k8s.io/min-available": "2"}})], "min-available"),
        ([deployment({"annotations": {"volcano.sh/network-topology-mode": "hard"}})], "topology-mode"),
        ([volcano_job() | {"metadata": {"name": "tf", **APART}}], "Job 'tf': .*anti-affinity"),
        (train_job(annotations={"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}), "exclusive"),
        (
            [volcano_job(tasks=[{"replicas": 1, "template": pod_template(resourceClaims=[{}])}])],
            r"spec.tasks\[0\].template.spec.resourceClaims",
        ),
    ],
)
def test_nothing_that_places_or_groups_pods_is_passed_over(documents, words):
    with pytest.raises(FormatError, match=words):
        submit(*documents)


def test_what_does_not_place_a_pod_is_accepted():
    assert size(pod(priorityClass="high", imagePullPolicy="Always")) == {"core": 1}
    assert submit(deployment({"annotations": {"volcano.sh/numa-topology-policy": "none"}})).jobspecs


def batch_job(labels=None, annotations=None, **spec):
    job = manifest("Job", "train", {"parallelism": 3, "template": pod_template()} | spec)
    job["apiVersion"] = "batch/v1"
    job["metadata"] |= {"labels": labels or {}, "annotations": annotations or {}}
    return job


def test_a_job_in_a_kueue_queue_is_a_gang():
    queued = {"kueue.x-k8s.io/queue-name": "research"}
    partial = {"kueue.x-k8s.io/job-min-parallelism": "2"}
    assert [ask.gang for ask in asks(submit(batch_job()))] == [None] * 3
    assert [ask.gang.min for ask in asks(submit(batch_job(queued)))] == [3] * 3
    assert [ask.gang.min for ask in asks(submit(batch_job(queued, partial)))] == [2] * 3
    with pytest.raises(FormatError, match="from 1 to 1"):
        submit(batch_job(queued, partial, completions=1))


def priority_class(name, value, kind="PriorityClass", **more):
    return {"kind": kind, "metadata": {"name": name}, "value": value} | more


def test_priority_classes_give_the_jobs_priorities():
    classes = [
        priority_class("high", 1000),
        priority_class("low", -10),
        priority_class("usual", 5, globalDefault=True),
    ]
    names = ["high", "low", "", "system-node-critical", "absent"]
    pods = [
        manifest("Pod", f"p{at}", pod_template(priorityClassName=name)["spec"])
        for at, name in enumerate(names)
    ]
    submission = submit(*classes, *pods)
    assert submission.priorities == {0: 1016, 1: 12, 2: 21, 3: 2_000_001_016}
    assert submission.notes == [
        "the PriorityClass 'absent' has no effect: add its manifest to the files given"
    ]


def test_kueues_priority_class_outranks_the_pods():
    job = batch_job({"kueue.x-k8s.io/priority-class": "rush"}, template=pod_template(priority=1))
    submission = submit(job, priority_class("rush", 100, "WorkloadPriorityClass"))
    assert list(submission.priorities.values()) == [116] * 3


JOB_TEXT = """\
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      containers:
      - name: main
        env:
        - name: A
          value: b
{}: {{limits: {{nvidia.com/gpu: 4}}}}
"""


@pytest.mark.parametrize(
    "key",
    [*(" " * depth + "resources" for depth in (0, 2, 4, 6, 10)), "        resource", "        Resources"],
)
def test_a_misplaced_resources_key_is_an_error(key):
    assert size(asks(read(JOB_TEXT.format("        resources")))[0])["gpu"] == 4
    with pytest.raises(FormatError, match=rf"{key.strip()}.*indent"):
        read(JOB_TEXT.format(key))


@pytest.mark.parametrize("key", ["kind", "nvidia.com/gpu"])
def test_a_no_break_space_after_a_key_is_named(tmp_path, key):
    lines = ["apiVersion: v1", "kind: Pod", "metadata: {name: a}", "spec:", " containers:", " - resources:"]
    text = "\n".join([*lines, "    limits:", "     nvidia.com/gpu: 4"])
    (tmp_path / "pod.yaml").write_text(text.replace(f"{key}: ", f"{key}:\u00a0"))
    with pytest.raises(FormatError, match="no-break space"):
        read_submission([tmp_path / "pod.yaml"])
