"""What one pod asks for, counted as Kubernetes' admission and scheduler count it."""

from typing import Any

from msgspec import Struct, field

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
    imagePullSecrets hostname hostnameOverride subdomain setHostnameAsFQDN schedulerName tolerations priority
    priorityClassName preemptionPolicy readinessGates enableServiceLinks ephemeralContainers os
    priorityClass imagePullPolicy
"""  # the last two are no fields of a pod, but Volcano's examples have them there


class _Requirements(Struct, rename="camel"):
    requests: Raw = {}
    limits: Raw = {}


class _Port(Struct, rename="camel"):
    host_port: int = 0


class _Container(Struct, rename="camel"):
    name: str | int = ""
    command: list[Any] = []
    args: list[Any] = []
    resources: Raw = {}
    ports: list[_Port] = []
    restart_policy: str = ""


class _PodSpec(Struct, rename="camel"):
    containers: list[_Container]
    init_containers: list[_Container] = []
    resources: Raw = {}
    overhead: Raw = {}
    runtime_class_name: str = ""
    node_name: str = ""
    node_selector: Raw = {}
    affinity: Raw = {}
    host_network: bool = False
    active_deadline_seconds: Number = 0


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


def read_pod(template: Template, namespace: str, objects: Objects, path: str) -> Pod:
    """`path` is where the pod's spec is, for errors."""
    template.metadata.check_placement()
    spec = read_fields(template.spec, _PodSpec, path, _HARMLESS)
    if not spec.containers:
        raise FormatError("a pod needs at least one container")
    for container in (*spec.containers, *spec.init_containers):
        if any(port.host_port or spec.host_network for port in container.ports):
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
    amounts = total(_requests(spec, limits), parse_amounts(runtime.overhead.pod_fixed or spec.overhead))
    vendors = [vendor for name, vendor in GPU_VENDORS.items() if amounts.get(name)]
    if len(vendors) > 1:
        raise unsupported("asking for both nvidia.com/gpu and amd.com/gpu in one pod")
    labels = [*spec.node_selector.items(), *runtime.scheduling.node_selector.items()]
    labels += [("metadata.name", spec.node_name)] if spec.node_name else []
    constraints = [selectors.label(key, value) for key, value in labels]
    constraints += [selectors.affinity(spec.affinity), *map(selectors.vendor, vendors)]
    command = [str(word) for word in (*spec.containers[0].command, *spec.containers[0].args)]
    return Pod(Size.of(amounts), selectors.all_of(constraints), command, spec.active_deadline_seconds)


def _requests(spec: _PodSpec, limits: list[_Limit]) -> Amounts:
    """Init containers run one at a time, beside the sidecars that started before them."""
    sidecars: Amounts = {}
    starting: Amounts = {}
    for container in spec.init_containers:
        with_this = total(sidecars, _container_requests(container, limits))
        starting = largest(starting, with_this)
        sidecars = with_this if container.restart_policy == "Always" else sidecars
    running = total(sidecars, *(_container_requests(container, limits) for container in spec.containers))
    whole = read_fields(spec.resources, _Requirements, "spec.resources", "")
    requests = parse_amounts(whole.limits) | largest(running, starting) | parse_amounts(whole.requests)
    _check_range(requests, {}, [limit for limit in limits if limit.type == "Pod"], "the pod")
    return requests


def _container_requests(container: _Container, ranges: list[_Limit]) -> Amounts:
    own = read_fields(container.resources, _Requirements, "resources", "")
    limits = parse_amounts(own.limits)
    requests = limits | parse_amounts(own.requests)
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
