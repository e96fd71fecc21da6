"""Turns Kubernetes manifests into jobspecs: one for each pod, with the terms of its gang."""

from typing import Any

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.members import Submission
from fluxsched.importers.kubernetes.objects import Objects
from fluxsched.importers.kubernetes.pod_groups import add_pods
from fluxsched.importers.kubernetes.train_job import add_train_job
from fluxsched.importers.kubernetes.volcano_job import add_volcano_job


def read_manifests(documents: list[Any]) -> Submission:
    objects = Objects(documents)
    submission = Submission()
    for kind, add in (("TrainJob", add_train_job), ("VolcanoJob", add_volcano_job)):
        for job in objects.of(kind):
            with job.blamed():
                add(submission, job, objects)
    add_pods(submission, objects)
    if not submission.jobspecs:
        raise FormatError("the manifests have no pods: add a TrainJob, a Volcano Job, or a PodGroup's pods")
    submission.notes = list(objects.notes)
    return submission
