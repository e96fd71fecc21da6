"""What the commands print. Users' text is escaped, so that nothing in it can act on a terminal."""

import pwd
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def plain(value: object) -> str:
    text = str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF")
        for each in text
    )


def cut(text: str, most: int) -> str:
    if width(text) <= most:
        return text
    text = text[:most]
    while text and width(text) >= most:
        text = text[:-1]
    return text + "+" if most > 0 else ""


def table(header: Sequence[str], rows: Iterable[Sequence[object]], widest: int = 40) -> Iterator[str]:
    """Aligned lines. A column that is empty throughout is left out, and only the last is never cut."""
    cells = [[plain(cell) for cell in row] for row in rows]
    shown = [index for index in range(len(header)) if not cells or any(row[index] for row in cells)]
    *inner, last = shown
    sizes = {
        index: max(len(header[index]), min(widest, max((width(row[index]) for row in cells), default=0)))
        for index in inner
    }
    for row in (header, *cells):
        parts = ((cut(row[index] or "-", size), size) for index, size in sizes.items())
        yield ("".join(text + " " * (size + 2 - width(text)) for text, size in parts) + row[last]).rstrip()


def show(lines: Iterable[str]) -> None:
    if text := "\n".join(map(plain, lines)):
        click.echo(text)


def show_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value)))  # in ASCII, so with no raw control character


def complain(fault: object) -> None:
    click.echo(f"fluxsched: {plain(fault)}", err=True)


@cache
def user_name(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except (KeyError, OverflowError):
        return str(user)
