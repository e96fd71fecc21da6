"""Names the character that a parser tripped on, where the user cannot see it in the file."""

import re
import unicodedata

_PLACE = re.compile(r"\bline (\d+),? column (\d+)|\(byte (\d+)\)|\bposition (\d+)")
_UNNAMED = {"\t": "tab", "\0": "null byte", "\x0c": "form feed", "\x1b": "escape character"}
_LOOKALIKES = "\u2018\u2019\u201c\u201d\u2013\u2014\u2212"  # what word processors make of quotes and dashes
# What is left of these where UTF-8 was taken for Windows-1252, by an editor or in a very short file.
_AS_WINDOWS_1252 = {each.encode().decode("cp1252"): each for each in "\u200b\u200c\u200e\ufeff"}


def character_name(character: str) -> str:
    """Such as `a no-break space (U+00A0)`."""
    name = _UNNAMED.get(character) or unicodedata.name(character, "control character").lower()
    return f"{'an' if name[0] in 'aeio' else 'a'} {name} (U+{ord(character):04X})"


def first_invisible(text: str) -> str | None:
    """The first character that shows as a space, or as nothing, and is no space, tab or line end."""
    for misread, character in _AS_WINDOWS_1252.items():
        text = text.replace(misread, character)
    return next((each for each in text if not each.isprintable() and each not in "\t\n\r"), None)


def invisible_cause(fault: Exception, text: str) -> str:
    """Words to append to an error of a TOML, JSON or YAML parser about `text`. Empty if it needs none."""
    if found := first_invisible(str(fault)):  # in the name of a key, say
        return f"; that has {character_name(found)}"
    offsets = _offsets(fault, text)
    for offset in offsets:
        start, end = text.rfind("\n", 0, offset) + 1, offset + 200
        near = text[max(start, offset - 200) : end].partition("\n")[0]
        at = text[offset : offset + 1]
        if found := at if at and at in f"\t{_LOOKALIKES}" else first_invisible(at + near):
            return _blame(found, text, start)
    for offset in offsets:  # YAML takes `key:` and such a space for text, and stops only at the next line
        end = max(0, text.rfind("\n", 0, offset))
        above = text[max(0, end - 200) : end].rpartition("\n")[2]
        if found := first_invisible(above.partition("#")[0].partition(":")[2][:1]):
            return _blame(found, text, end)
    return ""


def _blame(character: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"; line {line} has {character_name(character)}: type it again as plain text"


def _offsets(fault: Exception, text: str) -> list[int]:
    """Where the parser stopped. YAML also gives the start of what it was reading."""
    offsets = []
    for line, column, byte, position in reversed(_PLACE.findall(str(fault))):
        if line:
            before = text.split("\n", int(line) - 1)
            offsets.append(len(text) - len(before[-1]) + int(column) - 1)
        else:
            offsets.append(
                len(text.encode(errors="replace")[: int(byte or position)].decode(errors="ignore"))
            )
    return offsets
