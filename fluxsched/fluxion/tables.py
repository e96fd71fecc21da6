"""Fluxion's options, from the three places that have them: Flux's configuration, the arguments that Flux
would load the modules with, and the modules that are loaded. Fluxion reads each option as text."""

from collections.abc import Mapping
from typing import Any

RESOURCE, QMANAGER = "sched-fluxion-resource", "sched-fluxion-qmanager"
MODULES = (RESOURCE, QMANAGER)
LINE_OPTIONS = ("queue-policy", "queue-params", "policy-params")  # each also has a `-per-queue` form

Options = dict[str, str]
# By module and key: the value that a loaded module had, and the configuration's at that time.
Arguments = dict[str, dict[str, tuple[str, str]]]

_DEFAULTS = {
    RESOURCE: {
        "match-policy": "first",
        "match-format": "rv1_nosched",
        "load-file": "",
        "subsystems": "containment",
        "traverser": "simple",
    },
    QMANAGER: {"queue-policy": "fcfs"}
    | dict.fromkeys([*LINE_OPTIONS[1:], *(f"{key}-per-queue" for key in LINE_OPTIONS)], ""),
}
_VARIABLES = {RESOURCE: "FLUXION_RESOURCE_OPTIONS", QMANAGER: "FLUXION_QMANAGER_OPTIONS"}


def table(value: object, *path: str) -> dict[str, Any]:
    """The table at a path, or an empty one: Flux does not check the tables of a module that is not loaded."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def pairs(text: str, between: str | None, within: str) -> Options:
    """Reads `a=1,b=2` and `batch:easy debug:fcfs`."""
    return {key: value for item in text.split(between) if item for key, _, value in [item.partition(within)]}


def options(values: Mapping[str, Any]) -> Options:
    def text(value: object) -> str:
        if isinstance(value, dict):
            return ",".join(f"{key}={item}" for key, item in value.items())
        return "" if value is None else str(value)

    return {"match-policy" if key == "policy" else key: text(value) for key, value in values.items()}


def configured(config: Mapping[str, Any], module: str, environment: Mapping[str, str]) -> Options:
    """What the module would have if Flux loaded it now."""
    words = table(config, "modules", module).get("args")
    if _VARIABLES[module] in environment:
        words = environment[_VARIABLES[module]].split()
    arguments = (str(word).partition("=") for word in (words if isinstance(words, list) else ()))
    return options(table(config, module)) | options({key: value for key, _, value in arguments})


def arguments(module: str, params: Mapping[str, Any], written: Options) -> dict[str, tuple[str, str]]:
    """Where a loaded module's `params` differ from what is `written`, and from the module's defaults."""
    in_force = options({key: value for key, value in params.items() if not isinstance(value, dict)})
    lines = {name: value for name, value in params.items() if isinstance(value, dict)}
    for key in LINE_OPTIONS if lines else ():
        usual, own = in_force.get(key, ""), pairs(written.get(f"{key}-per-queue", ""), None, ":")
        if any(line.get(key) != own.get(name, usual) for name, line in lines.items()):
            unusual = (f"{name}:{line.get(key)}" for name, line in lines.items() if line.get(key) != usual)
            in_force[f"{key}-per-queue"] = " ".join(unusual)
    return {
        key: (in_force[key], written.get(key, ""))
        for key, default in _DEFAULTS[module].items()
        if key in in_force and in_force[key] != written.get(key, default)
    }


def with_arguments(written: Options, given: Mapping[str, tuple[str, str]]) -> Options:
    """An argument outlives its module, until the operator changes that key in the configuration."""
    return written | {key: value for key, (value, then) in given.items() if written.get(key, "") == then}


def in_force(config: Mapping[str, Any], given: Arguments, environment: Mapping[str, str]) -> dict[str, Any]:
    """The tables of Flux's whole configuration that matter to a scheduler."""
    found = {name: config[name] for name in ("queues", "access") if name in config}
    for module in MODULES:
        if values := with_arguments(configured(config, module, environment), given.get(module, {})):
            found[module] = values
    return found


def queue_refusal(config: Mapping[str, Any], name: str) -> str:
    """Why a job that was submitted to this queue cannot run; empty if Flux still has the queue."""
    queues = table(config, "queues")
    if name in queues or not (name or queues):
        return ""
    if name:
        return f"queue {name} does not exist, so the request is unsatisfiable"
    return "queues were set up after this job was submitted without one, so the request is unsatisfiable"
