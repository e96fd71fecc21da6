"""Writes a JSON Schema for every message, from the types. With --check it only reports drift.

rfc/TOPIC.request.json and .response.json are between a scheduler and a job manager.
api/METHOD.params.json and .result.json are between a client and the daemon.
"""

import importlib
import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from pyroaring import AbstractBitMap

import fluxsched.api.schema
from fluxsched.api.schema.messages import EVENT, Event
from fluxsched.api.schema.rpc import Method
from fluxsched.formats.resource_set import R
from fluxsched.protocol.payloads import MESSAGES

FOLDER = Path(__file__).parent

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
# Fields that the code passes on unread, and that so have no type of their own.
_OPAQUE = {
    "jobspec": {"type": "object", "description": "An RFC 14 or RFC 25 jobspec."},
    "R": {"$ref": "#/$defs/R"},
}


def methods() -> list[Method[Any, Any]]:
    names = [each.name for each in pkgutil.iter_modules(fluxsched.api.schema.__path__)]
    modules = [importlib.import_module(f"fluxsched.api.schema.{name}") for name in names]
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Method)}
    return sorted(found, key=lambda method: method.name)


def _types() -> Iterator[tuple[str, Any]]:
    for topic, (request, response) in MESSAGES.items():
        yield f"rfc/{topic}.request", request
        yield f"rfc/{topic}.response", response
    for method in methods():
        yield f"api/{method.name}.params", method.params
        yield f"api/{method.name}.result", method.result
    yield f"api/{EVENT}.params", Event


def _custom(wanted: type) -> dict[str, Any]:
    if issubclass(wanted, AbstractBitMap):
        return {"type": "string", "description": "An RFC 22 idset."}
    raise NotImplementedError(wanted)


def _without_raw_defaults(wanted: Any) -> Any:
    """msgspec cannot write an absent Raw field's default."""
    fields = msgspec.structs.fields(wanted)
    raw = [(field.name, Any, None) for field in fields if isinstance(field.default, msgspec.Raw)]
    namespace = {"__doc__": wanted.__doc__}
    return msgspec.defstruct(wanted.__name__, raw, bases=(wanted,), namespace=namespace) if raw else wanted


def _schema(name: str, wanted: Any) -> dict[str, Any]:
    schema = msgspec.json.schema(_without_raw_defaults(wanted), schema_hook=_custom)
    for definition in list(schema.get("$defs", {}).values()):
        fields = definition.get("properties", {})
        for key in _OPAQUE.keys() & fields.keys():
            if not fields[key].keys() - {"default"}:
                fields[key] = _OPAQUE[key]
                if key == "R":
                    schema["$defs"] |= msgspec.json.schema(R)["$defs"]
    return {"$schema": _DRAFT, "title": name.partition("/")[2], **schema}


def schemas() -> dict[Path, dict[str, Any]]:
    found = {
        FOLDER / f"{name}.json": _schema(name, wanted) for name, wanted in _types() if wanted is not None
    }
    return {path: json.loads(json.dumps(schema)) for path, schema in found.items()}


def drift() -> list[Path]:
    """The files that are missing, outdated or left over."""
    wanted = schemas()
    present = {path: json.loads(path.read_text()) for path in FOLDER.glob("*/*.json")}
    return sorted(path for path in wanted | present if wanted.get(path) != present.get(path))


def main() -> int:
    stale, wanted = drift(), schemas()
    if "--check" in sys.argv:
        for path in stale:
            print(f"{path} has drifted from the types: run proto/generate.py", file=sys.stderr)
        return int(bool(stale))
    for path in stale:
        if path in wanted:
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(wanted[path], indent=1, sort_keys=True) + "\n")
        else:
            path.unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
