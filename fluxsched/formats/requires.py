"""RFC 35 queries, as `flux submit --requires` reads them, into RFC 31 constraints."""

import re
from typing import Any

from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.scanner import Scanner

_OPERATORS = {"host": "hostlist", "hosts": "hostlist", "rank": "ranks"}
_END = r"(?![^\s()|&'\"])"  # so that a property such as or-1 is not a keyword
_OR = re.compile(rf"\|\|?|or{_END}")
_AND = re.compile(rf"&&?|and{_END}")
_NOT = re.compile(rf"not{_END}")
_TERM = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s()|&'"]+)""")

Constraint = dict[str, Any]


def parse_requires(query: str) -> Constraint:
    """A bare word is a property; `host:` and `rank:` take a hostlist and an idset."""
    scanner = Scanner(query, "constraint query")
    constraint = _any_of(scanner, 1)
    scanner.expect(r"\Z", "its end")
    try:
        parse_constraint(constraint)
    except FormatError as fault:
        raise FormatError(f"bad constraint query {quoted(query)}: {fault}") from None
    return constraint


def _any_of(scanner: Scanner, depth: int) -> Constraint:
    terms = [_all_of(scanner, depth)]
    while scanner.take(_OR):
        terms.append(_all_of(scanner, depth))
    return terms[0] if len(terms) == 1 else {"or": terms}


def _all_of(scanner: Scanner, depth: int) -> Constraint:
    terms = [_unary(scanner, depth)]
    while scanner.take(_AND) or not (scanner.sees(_OR) or scanner.sees(r"\)|\Z")):
        term = _unary(scanner, depth)
        if "properties" in term and "properties" in terms[-1]:
            terms[-1]["properties"] += term["properties"]
        else:
            terms.append(term)
    return terms[0] if len(terms) == 1 else {"and": terms}


def _unary(scanner: Scanner, depth: int) -> Constraint:
    scanner.check_depth(depth)
    if scanner.take(_NOT):
        return {"not": [_unary(scanner, depth + 1)]}
    if scanner.take("-"):
        return {"not": [_term(scanner)]}
    if scanner.take(r"\("):
        inside = _any_of(scanner, depth + 1)
        scanner.expect(r"\)", ")")
        return inside
    return _term(scanner)


def _term(scanner: Scanner) -> Constraint:
    text = _word(scanner, "a property, host:NAMES or rank:IDS")
    if text.endswith(":"):
        text += _word(scanner, f"a value after {quoted(text)}")
    operator, colon, operand = text.partition(":")
    if not colon:
        operator, operand = "properties", text
    operator = _OPERATORS.get(operator, operator)
    return {operator: operand.split(",") if operator == "properties" else [operand]}


def _word(scanner: Scanner, expected: str) -> str:
    if scanner.sees(_AND) or scanner.sees(_OR) or scanner.sees("-"):
        scanner.fail(f"expected {expected}")
    match = scanner.expect(_TERM, expected)
    return match[1] or match[2] or match[3]
