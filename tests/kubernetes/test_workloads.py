"""Pods that real programs make."""

import shutil

import pytest

from tests.kubernetes.plane import DOCS, Program, lacking, until
from tests.kubernetes.space import GPU


def bound_pods(space):
    return [each["metadata"]["name"] for each in space.listed() if each["spec"].get("nodeName")]


@pytest.mark.skipif(bool(lacking("kube-controller-manager")), reason=lacking("kube-controller-manager"))
def test_the_manuals_job_runs_to_completion_under_the_real_controller(space):
    plane = space.plane
    flags = {"kubeconfig": plane.kubeconfig, "controllers": "job", "secure-port": 0, "leader-elect": "false"}
    with plane.start("kube-controller-manager", flags):
        space.add_node("a", cpu="1500m")
        plane.apply(DOCS / "gang.yaml", space.name)
        until(lambda: len(space.listed()) == 4)
        for each in space.listed():
            space.waits(each["metadata"]["name"])
        space.add_node("b", cpu="500m")
        until(lambda: len(bound_pods(space)) == 4)
        space.add_pod("next", {"cpu": "1"})
        space.waits("next", "estimated start")  # from the Job's own deadline
        for name in bound_pods(space):
            space.set_phase(name, "Succeeded")

        def is_complete():
            status = plane.call("GET", f"/apis/batch/v1/namespaces/{space.name}/jobs/train")["status"]
            return any(each["type"] == "Complete" for each in status.get("conditions", ()))

        until(is_complete)


@pytest.mark.skipif(
    not shutil.which("spark-submit"), reason="needs spark-submit on PATH (PyPI: pyspark) and Java"
)
def test_sparks_executors_are_bound_as_one_gang(space, tmp_path):
    space.add_node("a", **{GPU: "2"})
    space.add_group("spark", minMember=3)
    (tmp_path / "app.py").write_text("import pyspark, time\npyspark.SparkContext()\ntime.sleep(300)\n")
    settings = {
        "kubernetes.scheduler.name": "fluxsched",
        "kubernetes.executor.label.scheduling.x-k8s.io/pod-group": "spark",
        "kubernetes.namespace": space.name,
        "kubernetes.container.image": "none",
        "executor.instances": 3,
        "executor.resource.gpu.amount": 1,
        "executor.resource.gpu.vendor": "nvidia.com",
        "executor.resource.gpu.discoveryScript": "/bin/true",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "ui.enabled": "false",
    }
    words = ["spark-submit", "--master", f"k8s://{space.plane.server}"]
    words += [word for key, value in settings.items() for word in ("--conf", f"spark.{key}={value}")]
    environment = {"KUBECONFIG": space.plane.kubeconfig, "SPARK_LOCAL_IP": "127.0.0.1"}
    with Program([*words, tmp_path / "app.py"], tmp_path / "log", **environment) as spark:
        until(lambda: len(space.listed()) == 3, spark.said)
        for each in space.listed():
            space.waits(each["metadata"]["name"])
        space.add_node("b", **{GPU: "1"})
        until(lambda: len(bound_pods(space)) == 3)
