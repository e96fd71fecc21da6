"""`fluxsched top`."""

import re
import shutil
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from fluxsched.cli.connection import Daemon, connected
from fluxsched.cli.output import cut, plain, show, width
from fluxsched.cli.screens import SCREENS, Line, Window, frame
from fluxsched.formats.errors import FluxschedError

if TYPE_CHECKING:
    import curses

_MARKS = re.compile(r"(?<!\S)[.+#x=R>]+(?!\S)")
_COLOURS = {"#": 2, "+": 3, "x": 1, "=": 6, "R": 5}  # green, yellow, red, cyan, magenta
_REST_FACTOR = 5  # a daemon that is slow to answer is asked less often


@click.command()
@click.option("--view", type=click.Choice(list(SCREENS)), default="overview", help="The first screen.")
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=2, metavar="SECONDS", show_default=True,
    help="Between updates.",
)  # fmt: skip
@click.option("--once", is_flag=True, help="Print one screen and exit, as it does into a pipe.")
@connected
def top(daemon: Daemon, view: str, interval: float, once: bool) -> None:
    """Watch the nodes, GPUs, queue and plan.

    Keys: 1 to 5 or Tab change the screen; the arrows, PgUp, PgDn and Home scroll; q quits.
    """
    size = shutil.get_terminal_size((110, 40))
    head, body = frame(daemon, view, Window(size.lines - 1, size.columns))  # with no daemon, fail here
    if once or not (sys.stdout.isatty() and sys.stdin.isatty()):
        return show(cut(plain(line.text), size.columns) for line in head + body)
    import curses

    try:
        curses.setupterm()
        with suppress(KeyboardInterrupt):
            curses.wrapper(_watch, daemon, view, interval)
    except curses.error as fault:
        raise FluxschedError(f"cannot draw on this terminal ({fault}): set TERM, or give --once") from None


def _watch(screen: "curses.window", daemon: Daemon, view: str, interval: float) -> None:
    import curses

    with suppress(curses.error):
        curses.use_default_colors()
        for colour in _COLOURS.values():
            curses.init_pair(colour, colour, -1)
        curses.curs_set(0)
    names, offset = list(SCREENS), 0
    while True:
        (rows, columns), began = screen.getmaxyx(), time.monotonic()
        page = 1
        try:
            head, body = frame(daemon, view, Window(rows - 1, columns, offset))
            page = max(1, rows - len(head) - 2)
            if offset and not body:  # past the end
                offset = max(0, offset - page)
                continue
        except FluxschedError as fault:
            head, body = [Line("waiting for the daemon", "heading")], [Line(str(fault))]
        menu = " ".join(
            f"{key}:{name.upper() if name == view else name}" for key, name in enumerate(names, 1)
        )
        _paint(screen, head + body, f"q:quit {menu}")
        screen.timeout(int(1000 * max(interval, _REST_FACTOR * (time.monotonic() - began))))
        moves = {curses.KEY_DOWN: 1, curses.KEY_UP: -1, curses.KEY_NPAGE: page, curses.KEY_PPAGE: -page}
        while (key := screen.getch()) != -1:  # all that were typed, so that a held key does not lag
            if key == ord("q"):
                return
            if key == ord("\t") or 0 <= key - ord("1") < len(names):
                index = names.index(view) + 1 if key == ord("\t") else key - ord("1")
                view, offset = names[index % len(names)], 0
            offset = 0 if key == curses.KEY_HOME else max(0, offset + moves.get(key, 0))
            screen.timeout(0)
        if not sys.stdin.isatty():  # the terminal has gone
            return


def _paint(screen: "curses.window", lines: list[Line], menu: str) -> None:
    import curses

    rows, columns = screen.getmaxyx()
    screen.erase()
    for row, line in (*enumerate(lines[: rows - 1]), (rows - 1, Line(menu, "heading"))):
        text = cut(plain(line.text), columns - 1)
        with suppress(curses.error, UnicodeError):  # the terminal is being resized, or lacks a character
            screen.addstr(row, 0, text, curses.A_BOLD if line.style == "heading" else 0)
            for match in _MARKS.finditer(text if line.style == "marks" and curses.has_colors() else ""):
                for column, mark in enumerate(match[0], width(text[: match.start()])):
                    screen.chgat(row, column, 1, curses.color_pair(_COLOURS.get(mark, 0)))
    screen.refresh()
