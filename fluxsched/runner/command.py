"""Starts a job's command on what the job holds of this host."""

import errno
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fluxsched.api.schema.messages import Job
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import bits, parse_mask
from fluxsched.importers.job_environment import cpus_of_cores, job_environment
from fluxsched.runner.programs import CannotExecute, plain_script

_ONLY_SOMETIMES = ("FLUXSCHED_RESUMING", "FLUXSCHED_ARRAY_INDEX", "FLUXSCHED_GPU_SHARE")


def job_variables(job: Job) -> dict[str, str]:
    variables = {"FLUXSCHED_JOB_ID": job.id, "FLUXSCHED_ATTEMPT": job.attempt}
    if job.resuming:
        variables["FLUXSCHED_RESUMING"] = 1
    if job.index is not None:
        variables["FLUXSCHED_ARRAY_INDEX"] = job.index
    if not (place := job.rendezvous):
        return {name: str(value) for name, value in variables.items()}
    # Each member sees only its own GPUs, so its first is always number 0.
    variables |= {"RANK": place.rank, "WORLD_SIZE": place.world_size, "LOCAL_RANK": 0}
    address = "127.0.0.1" if place.master_addr == job.hosts else place.master_addr  # its name may not resolve
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(place.master_port)}
    return {name: str(value) for name, value in variables.items()} | meeting


def start_command(
    job: Job, command: Sequence[str], environ: Mapping[str, str], warn: Callable[[object], None], **how: Any
) -> int:
    """Returns its pid. `how` goes to Popen."""
    assert job.R
    environment = {name: value for name, value in environ.items() if name not in _ONLY_SOMETIMES}
    environment |= job_environment(job.R, environ, warn, job.id) | job_variables(job)

    def start(words: Sequence[str]) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(words, env=environment, **how)
        except OSError as fault:
            if fault.errno == errno.ENOEXEC and (path := plain_script(words[0], environ, how.get("cwd", ""))):
                return start(["/bin/sh", path, *words[1:]])
            raise CannotExecute(words[0], fault) from None

    own_cpus = os.sched_getaffinity(0)
    try:  # the command inherits it
        os.sched_setaffinity(0, cpus_of_cores(bits(parse_mask(job.R.execution.R_lite[0].children.core))))
    except (FluxschedError, OSError) as fault:
        warn(f"the command is not bound to its cores ({fault}): compare with `fluxsched discover`")
    try:
        child = start(command)
    finally:
        os.sched_setaffinity(0, own_cpus)
    child.returncode = 0  # the keeper reaps all children itself, so Popen must not
    return child.pid
