"""Slurm's topology.conf, and the files that it includes."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.text import name_of, read_text
from fluxsched.importers.numbers import whole
from fluxsched.importers.slurm.topology import Names, SlurmTopology

MAX_TEXT = 2**24  # of all the files together
MAX_FILES = 4096
MAX_NESTING = 16

_SETTING = re.compile(r'\s*(\w+)\s*=\s*("[^"]*"|\S*)\s*')
_INCLUDE = re.compile(r"include\s+([^=\s][^=]*)", re.IGNORECASE)
_KEYS = {
    "switchname": {"switches", "nodes", "linkspeed"},
    "blockname": {"nodes"},
    "blocksizes": set[str](),
}


def read_conf(text: str, path: Path) -> SlurmTopology:
    reader = _Reader(path.parent)
    reader.read(text, (path.resolve(),))
    if not reader.topology:
        raise FormatError("it has no SwitchName or BlockName lines")
    reader.topology.finish()
    return reader.topology


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.topology = SlurmTopology(Names())
        self._folder = folder
        self._files = self._characters = 0

    def read(self, text: str, within: tuple[Path, ...]) -> None:
        self._files, self._characters = self._files + 1, self._characters + len(text)
        if self._files > MAX_FILES or self._characters > MAX_TEXT or len(within) > MAX_NESTING:
            raise FormatError(
                f"the includes are over {MAX_FILES:,} files, {MAX_TEXT:,} characters or {MAX_NESTING} deep"
            )
        for number, line in _lines(text):
            try:
                if include := _INCLUDE.fullmatch(line):
                    self._include(include[1].strip('"'), within)
                else:
                    self._add(_settings(line))
            except FormatError as fault:
                raise FormatError(f"line {number}: {fault}") from None

    def _include(self, name: str, within: tuple[Path, ...]) -> None:
        """As in Slurm, a relative name is in the first file's folder, and may have a `*`."""
        if "%c" in name or not name.isprintable():
            raise FormatError(f"cannot include {quoted(name)}: write the file's name out in full")
        for each in sorted(glob.glob(name, root_dir=self._folder)) if "*" in name else [name]:
            path = self._folder / each
            text = read_text(path, MAX_TEXT)
            if path.resolve() in within:
                raise FormatError(f"{name_of(path)} includes itself")
            try:
                self.read(text, (*within, path.resolve()))
            except FormatError as fault:
                raise FormatError(f"{name_of(path)}: {fault}") from None

    def _add(self, settings: dict[str, str]) -> None:
        kind, name = next(iter(settings.items()))
        if kind not in _KEYS:
            raise FormatError(
                f"a line starts with SwitchName, BlockName, BlockSizes or Include, not {quoted(kind)}"
            )
        if unknown := settings.keys() - _KEYS[kind] - {kind}:
            raise FormatError(f"{quoted(min(unknown))} is not a setting of such a line")
        if not name or "=" in name:
            raise FormatError(f"expected a name or sizes after the first =, not {quoted(name)}")
        if kind == "blocksizes":
            self.topology.set_block_sizes(whole(size, "a block size") for size in name.split(","))
        elif kind == "blockname":
            self.topology.add_block(name, settings.get("nodes", ""))
        else:
            self.topology.add_switch(name, settings.get("nodes", ""), settings.get("switches", ""))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    pieces = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        content = line.partition("#")[0].rstrip()
        pieces.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if joined := "".join(pieces).strip():
                yield number, joined
            pieces = []


def _settings(line: str) -> dict[str, str]:
    settings = {}
    at = 0
    while at < len(line):
        if not (match := _SETTING.match(line, at)):
            raise FormatError(f"expected Name=value, not {quoted(line[at:])}")
        settings[match[1].lower()], at = match[2].strip('"'), match.end()
    return settings
