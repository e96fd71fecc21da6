"""Node selectors as RFC 31 constraints. The label `key: value` is the property `key=value`."""

from msgspec import Struct

from fluxsched.formats.errors import quoted
from fluxsched.importers.kubernetes.objects import Raw, read_fields, unsupported
from fluxsched.importers.kubernetes.pod_spec import Expression, NodeAffinity
from fluxsched.importers.kubernetes.quantities import GPU_VENDORS
from fluxsched.importers.models import label_property

_HOST = ("kubernetes.io/hostname", "metadata.name")
_SYSTEM = ("kubernetes.io/os", "beta.kubernetes.io/os")
_ARCHITECTURE = ("kubernetes.io/arch", "beta.kubernetes.io/arch")
_ARCHITECTURES = ("amd64", "arm64", "ppc64le", "s390x", "riscv64")
_NEVER: Raw = {"not": [{}]}


class _Affinity(Struct, rename="camel"):
    node_affinity: Raw = {}


def label(key: str, value: object) -> Raw:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if key in _HOST:
        return {"hostlist": [text]}
    if key in _SYSTEM:
        return {} if text == "linux" else _NEVER
    names = [f"{key}={text}"]
    if key in _ARCHITECTURE and text in _ARCHITECTURES:
        others = [name for other in _ARCHITECTURES if other != text for name in (other, f"{key}={other}")]
        return {"properties": [f"^{name}" for name in others]}
    if name := label_property(key, text):
        names.append(name)
    elif text in ("", "true"):
        names.append(key)
    return _joined("or", [{"properties": [name]} for name in names])


def vendor(name: str) -> Raw:
    """Nodes with this vendor's GPUs, and those that do not say whose they have."""
    others = [f"^{other}" for other in GPU_VENDORS.values() if other != name]
    return {"or": [{"properties": [name]}, {"properties": others}]}


def affinity(raw: Raw) -> Raw:
    nodes = read_fields(raw, _Affinity, "affinity", "").node_affinity
    fields = read_fields(nodes, NodeAffinity, "affinity.nodeAffinity", "")
    if not (required := fields.required_during_scheduling_ignored_during_execution):
        return {}
    terms = [[*term.match_expressions, *term.match_fields] for term in required.node_selector_terms]
    return _joined("or", [all_of([_expression(each) for each in term]) for term in terms if term])


def _expression(expression: Expression) -> Raw:
    if expression.operator not in ("In", "NotIn"):
        raise unsupported(f"the nodeAffinity operator {quoted(expression.operator)}")
    having = _joined("or", [label(expression.key, value) for value in expression.values])
    return having if expression.operator == "In" else {"not": [having]}


def all_of(constraints: list[Raw]) -> Raw:
    return _joined("and", [each for each in constraints if each]) if any(constraints) else {}


def _joined(operator: str, constraints: list[Raw]) -> Raw:
    if not constraints:
        return _NEVER
    return constraints[0] if len(constraints) == 1 else {operator: constraints}
