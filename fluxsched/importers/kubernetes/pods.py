"""A manifest's pod, with the defaults that Kubernetes' admission would give it."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.kubernetes import selectors
from fluxsched.importers.kubernetes.objects import (
    Number,
    Objects,
    Raw,
    Template,
    read_fields,
    unsupported,
)
from fluxsched.importers.kubernetes.pod_spec import Container, PodSpec, Requirements
from fluxsched.importers.kubernetes.priorities import class_value, default_value
from fluxsched.importers.kubernetes.quantities import (
    GPU_VENDORS,
    Amounts,
    Size,
    largest,
    parse_amounts,
    total,
)

_HARMLESS = """
    volumes restartPolicy terminationGracePeriodSeconds dnsPolicy dnsConfig serviceAccountName serviceAccount
    automountServiceAccountToken hostPID hostIPC hostUsers hostAliases shareProcessNamespace securityContext
    imagePullSecrets hostname hostnameOverride subdomain setHostnameAsFQDN schedulerName tolerations
    preemptionPolicy readinessGates enableServiceLinks ephemeralContainers os
    priorityClass imagePullPolicy
"""  # the last two are no fields of a pod, but Volcano's examples have them there
_CONTAINER_FIELDS = """
    image imagePullPolicy workingDir envFrom env resizePolicy restartPolicyRules volumeMounts volumeDevices
    livenessProbe readinessProbe startupProbe lifecycle terminationMessagePath terminationMessagePolicy
    securityContext stdin stdinOnce tty name ports restartPolicy
"""


class _ContainerExtras(Struct):
    command: list[Any] = []
    args: list[Any] = []
    resources: Raw = {}


class _ManifestSpec(PodSpec, kw_only=True):
    runtime_class_name: str = ""
    priority_class_name: str = ""
    affinity: Raw = field(default_factory=dict)
    active_deadline_seconds: Number = 0
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None


class _Limit(Struct, rename="camel"):
    type: str
    default: Raw = {}
    default_request: Raw = {}
    min: Raw = {}
    max: Raw = {}


class _LimitRange(Struct, rename="camel"):
    limits: list[_Limit] = []


class _Overhead(Struct, rename="camel"):
    pod_fixed: Raw = {}


class _Scheduling(Struct, rename="camel"):
    node_selector: Raw = {}


class _RuntimeClass(Struct, rename="camel"):
    overhead: _Overhead = field(default_factory=_Overhead)
    scheduling: _Scheduling = field(default_factory=_Scheduling)


class Pod(Struct):
    size: Size
    constraint: Raw
    command: list[str]
    deadline: int
    priority: int | None


def read_pod(template: Template, namespace: str, objects: Objects, path: str) -> Pod:
    """`path` is where the pod's spec is, for errors."""
    template.metadata.check_placement()
    spec = read_fields(template.spec, _ManifestSpec, path, _HARMLESS)
    if not spec.containers:
        raise FormatError("a pod needs at least one container")
    command = _check_containers(template.spec, path)
    if spec.host_ports():
        raise unsupported("hostPort (or a containerPort with hostNetwork)")
    runtime = _RuntimeClass()
    if spec.runtime_class_name:
        raw = objects.find("RuntimeClass", spec.runtime_class_name, namespace).raw
        runtime = read_fields(raw, _RuntimeClass, "its RuntimeClass")
    limits = [
        limit
        for each in objects.of("LimitRange")
        if each.namespace == namespace
        for limit in read_fields(each.spec, _LimitRange, "its LimitRange").limits
    ]
    requests = spec.requests(lambda container: _container_requests(container, limits))
    _check_range(requests, {}, [limit for limit in limits if limit.type == "Pod"], "the pod")
    amounts = total(requests, parse_amounts(runtime.overhead.pod_fixed or spec.overhead))
    vendors = [vendor for name, vendor in GPU_VENDORS.items() if amounts.get(name)]
    if len(vendors) > 1:
        raise unsupported("asking for both nvidia.com/gpu and amd.com/gpu in one pod")
    labels = [*spec.node_selector.items(), *runtime.scheduling.node_selector.items()]
    labels += [("metadata.name", spec.node_name)] if spec.node_name else []
    constraints = [selectors.label(key, value) for key, value in labels]
    constraints += [selectors.affinity(spec.affinity), *map(selectors.vendor, vendors)]
    return Pod(
        Size.of(amounts),
        selectors.all_of(constraints),
        command,
        spec.active_deadline_seconds,
        _priority(spec, objects),
    )


def _check_containers(raw: Raw, path: str) -> list[str]:
    """Returns the first container's command."""
    commands = []
    for field_name in ("containers", "initContainers"):
        for at, container in enumerate(raw.get(field_name, ())):
            extras = read_fields(container, _ContainerExtras, f"{path}.{field_name}[{at}]", _CONTAINER_FIELDS)
            read_fields(extras.resources, Requirements, "resources", "")
            commands.append([str(word) for word in (*extras.command, *extras.args)])
    whole = read_fields(raw.get("resources", {}), Requirements, f"{path}.resources", "")
    if others := [name for name in whole.amounts() if name not in ("cpu", "memory")]:
        raise FormatError(
            f"{path}.resources cannot hold {quoted(others[0])}: indent `resources` to stand in a container"
        )
    return commands[0]


def _priority(spec: _ManifestSpec, objects: Objects) -> int | None:
    if spec.priority is not None:
        return spec.priority
    return (
        class_value(spec.priority_class_name, objects) if spec.priority_class_name else default_value(objects)
    )


def _container_requests(container: Container, ranges: list[_Limit]) -> Amounts:
    limits, requests = parse_amounts(container.resources.limits), container.resources.amounts()
    ranges = [each for each in ranges if each.type == "Container"]
    for each in ranges:
        limits = parse_amounts(each.max | each.default) | limits
        requests = parse_amounts(each.min | each.max | each.default | each.default_request) | requests
    what = f"the container {quoted(container.name)}"
    if over := [name for name, limit in limits.items() if requests.get(name, 0) > limit]:
        raise FormatError(f"{what} requests more {quoted(over[0])} than its limit")
    _check_range(requests, limits, ranges, what)
    return requests


def _check_range(requests: Amounts, limits: Amounts, ranges: list[_Limit], what: str) -> None:
    most = largest(requests, limits)
    for each in ranges:
        outside = [name for name, least in parse_amounts(each.min).items() if requests.get(name, 0) < least]
        outside += [name for name, top in parse_amounts(each.max).items() if most.get(name, 0) > top]
        if outside:
            raise FormatError(f"the {quoted(outside[0])} of {what} is outside its namespace's LimitRange")
