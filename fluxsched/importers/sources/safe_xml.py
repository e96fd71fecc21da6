"""Parses XML that may be hostile: no entities, nothing fetched, and limits on depth and size."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from fluxsched.formats.errors import FormatError

MAX_DEPTH = 64
MAX_ELEMENTS = 200_000


def parse_xml(text: str) -> Element:
    builder = TreeBuilder()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        if depth > MAX_DEPTH or elements > MAX_ELEMENTS:
            raise FormatError(f"its XML is over {MAX_DEPTH} deep, or has over {MAX_ELEMENTS:,} elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(name: str, system: str | None, public: str | None, has_declarations: int) -> None:
        if has_declarations:
            raise FormatError("its XML declares entities or other markup, which no hardware tool does")

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = doctype
    try:
        parser.Parse(text, True)
    except expat.ExpatError as fault:
        raise FormatError(f"its XML is not well formed ({fault})") from None
    return builder.close()
