"""RFC 31 constraints, evaluated for all execution targets at once."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import ior

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.hostlist import MAX_HOSTS, HostMap, parse_hostlist
from fluxsched.formats.idset import parse_idset

MAX_DEPTH = 64
MAX_TERMS = 2**16

_ILLEGAL_IN_PROPERTY = frozenset("!&'\"^`|()")


class Constraint(Struct, frozen=True, array_like=True):
    operator: str
    values: tuple[str, ...] = ()
    terms: "tuple[Constraint, ...]" = ()

    def select(self, ranks: BitMap, properties: Mapping[str, BitMap], hosts: HostMap) -> BitMap:
        """Those of `ranks` that meet the constraint."""
        if self.operator == "properties":
            for name in self.values:
                having = properties.get(name.removeprefix("^"), BitMap())
                ranks = ranks - having if name.startswith("^") else ranks & having
            return ranks
        if self.operator == "hostlist":
            return ranks & _union(map(hosts.ranks, self.values))
        if self.operator == "ranks":
            below = ranks.max() + 1 if ranks else 0
            return ranks & _union(parse_idset(text, below) for text in self.values)
        if self.operator == "or" and self.terms:
            return _union(term.select(ranks, properties, hosts) for term in self.terms)
        met = ranks
        for term in self.terms:
            met = term.select(met, properties, hosts)
        return ranks - met if self.operator == "not" else met

    def walk(self) -> "Iterator[Constraint]":
        yield self
        for term in self.terms:
            yield from term.walk()


def _union(sets: Iterable[BitMap]) -> BitMap:
    """One set at a time, so that many are never held at once."""
    return reduce(ior, sets, BitMap())


def check_property_name(name: str) -> None:
    if not name or not _ILLEGAL_IN_PROPERTY.isdisjoint(name):
        raise FormatError(
            f"the property name {_plain(name)} is invalid: it cannot be empty or hold any of !&'\"^`|()"
        )


def _plain(word: str) -> str:
    """Unquoted where it is plain text, since Flux's users have scripts that look for its wording."""
    return word if quoted(word) == f"'{word}'" and word and " " not in word else quoted(word)


def parse_constraint(value: object) -> Constraint:
    return _Reader().read(value, 1)


class _Reader:
    """Counts across the whole constraint, so that many small terms cannot pass the limits."""

    def __init__(self) -> None:
        self.terms = 0
        self.hosts = 0

    def read(self, value: object, depth: int) -> Constraint:
        if depth > MAX_DEPTH:
            raise FormatError(f"constraints are nested more than {MAX_DEPTH} deep")
        if not isinstance(value, dict):
            raise FormatError(
                f'a constraint is an object such as {{"properties": [...]}}, not {quoted(value)}'
            )
        terms = tuple(self._operation(operator, values, depth) for operator, values in value.items())
        return terms[0] if len(terms) == 1 else Constraint("and", terms=terms)

    def _operation(self, operator: str, values: object, depth: int) -> Constraint:
        if operator not in ("and", "or", "not", "properties", "hostlist", "ranks"):
            raise FormatError(f"unknown constraint operator: {_plain(operator)}")
        if not isinstance(values, list):
            raise FormatError(f"the constraint operator {operator} takes a list")
        self.terms += len(values) + 1
        if operator == "hostlist":
            self.terms += sum(text.count(",") for text in values if isinstance(text, str))
        if self.terms > MAX_TERMS:
            raise FormatError(f"constraints have more than {MAX_TERMS} terms, or names and ranges of hosts")
        if operator in ("and", "or", "not"):
            return Constraint(operator, terms=tuple(self.read(term, depth + 1) for term in values))
        for text in values:
            if not isinstance(text, str):
                raise FormatError(f"the constraint operator {operator} takes strings, not {quoted(text)}")
            if operator == "properties":
                check_property_name(text.removeprefix("^"))
            elif operator == "ranks":
                parse_idset(text, below=0)
            else:
                self.hosts += sum(run.size for run in parse_hostlist(text))
                if self.hosts > MAX_HOSTS:
                    raise FormatError(f"constraints name more than {MAX_HOSTS} hosts")
        return Constraint(operator, tuple(values))
