"""Label selectors."""

import re
from collections.abc import Iterable, Mapping

from fluxsched.importers.kubernetes.pod_spec import Expression

HOSTNAME = "kubernetes.io/hostname"

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def accepts(expression: Expression, value: str | None) -> bool:
    """`value` is the label's, or None where there is no such label."""
    operator, values = expression.operator, expression.values
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    if value is None or len(values) != 1 or not all(map(_INTEGER.fullmatch, (value, values[0]))):
        return False
    return (
        int(value) > int(values[0]) if operator == "Gt" else operator == "Lt" and int(value) < int(values[0])
    )


def selects(expressions: Iterable[Expression], labels: Mapping[str, str]) -> bool:
    return all(accepts(each, labels.get(each.key)) for each in expressions)
