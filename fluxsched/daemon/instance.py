"""The daemon of an instance that the start-up task has started. It lives no longer than its broker.

The task runs `python -m fluxsched.daemon.instance check|serve INSTANCE`, where INSTANCE is JSON.
"""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from fluxsched.api.transport.locations import default_state_dir
from fluxsched.core import PolicyName
from fluxsched.daemon.revival import revived_if_killed
from fluxsched.daemon.service.state_store import FILE_NAME, StateStore
from fluxsched.daemon.state_dir import locked
from fluxsched.formats.errors import FluxschedError

VERSION = 1

_STATE_VARIABLE = "FLUXSCHED_STATE_DIR"
_PR_SET_PDEATHSIG = 1
_RESTARTS = 3  # after an internal fault


class Setup(Struct):
    """What `flux-setup` was told. It is stored in the task."""

    version: int
    config: str | None = None
    policy: PolicyName | None = None
    state_dir: str | None = None


class _Instance(Setup):
    uri: str = ""
    nested: bool = False

    @property
    def chosen_state_dir(self) -> str | None:
        """A nested instance never shares the directory of the one around it."""
        chosen = None if self.nested else os.environ.get(_STATE_VARIABLE) or self.state_dir
        return chosen and os.path.abspath(chosen)


def _read_instance(text: str) -> _Instance:
    fields = json.loads(text)
    if fields["version"] > VERSION:
        raise FluxschedError("a newer fluxsched wrote the start-up task: run `fluxsched flux-setup` again")
    return msgspec.convert(fields, _Instance)


def check_config(path: Path, nested: bool = False) -> None:
    from fluxsched.daemon.config import check_references, load_config

    check_references(load_config(path), path, topology=not nested)


def _check(instance: _Instance) -> None:
    """Prints the value that the instance's processes are to have for FLUXSCHED_STATE_DIR."""
    if instance.config:
        check_config(Path(instance.config), instance.nested)
    if chosen := instance.chosen_state_dir:
        with locked(Path(chosen)):
            StateStore(Path(chosen) / FILE_NAME).close()
    print(json.dumps(chosen))


def _scheduler_table(config: Path, state_dir: Path) -> Path:
    """The rest of the file is about the outer instance's hardware and ports."""
    from fluxsched.daemon.config import load_config

    outer, path = load_config(config), state_dir / "config.toml"
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in msgspec.structs.asdict(outer.scheduler).items()
        if f"scheduler.{key}" in outer.given
    ]
    with locked(state_dir):
        path.write_text("[scheduler]\n" + "".join(lines))
    return path


def _serve(instance: _Instance) -> None:
    if sys.platform == "linux":  # a broker that has died already is found out by the first connection
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a stop during the start is no death either
    with revived_if_killed(instance.uri):
        _run(instance)


def _run(instance: _Instance) -> None:
    from fluxsched.daemon.app import Options, run_daemon
    from fluxsched.daemon.service.scheduler import CoreFailed

    state_dir = default_state_dir(instance.uri)
    config = Path(instance.config) if instance.config else None
    if config and instance.nested:
        config = _scheduler_table(config, state_dir)
    options = Options(state_dir, config, instance.policy, flux=instance.uri)
    sys.stderr = sys.stdout  # the broker keeps stdout for `flux dmesg`, but shows stderr on the console
    for _ in range(_RESTARTS):
        try:
            return run_daemon(options)
        except CoreFailed as fault:
            print(fault, file=sys.__stderr__, flush=True)
    raise FluxschedError("the daemon keeps failing: `flux modprobe load sched feasibility` loads Flux's own")


if __name__ == "__main__":
    try:
        {"check": _check, "serve": _serve}[sys.argv[1]](_read_instance(sys.argv[2]))
    except FluxschedError as fault:
        print(fault, file=sys.__stderr__)
        sys.exit(fault.exit_code)
