"""Finds the slips of typing that would silently take a pod's resources away."""

from typing import Any

from fluxsched.formats.errors import FormatError, quoted

_CONTAINERS = ("containers", "initContainers")
_AMOUNTS = ("limits", "requests")
_FREE_FORM = ("status", "managedFields")


def check_slips(value: Any, path: tuple[str, ...] = ()) -> None:
    """`path` leaves list indices out."""
    if isinstance(value, list):
        for item in value:
            check_slips(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            here = (*path, key)
            if key in _AMOUNTS and isinstance(item, dict) and set(item) - {"storage"} and not _is_read(path):
                raise FormatError(
                    f"{quoted('.'.join(here), 160)} would be ignored: check its spelling and indentation. "
                    f"A container's {key} stand under its `resources`"
                )
            if key not in _FREE_FORM:
                check_slips(item, here)


def _is_read(path: tuple[str, ...]) -> bool:
    if path[-1:] == ("resourcesPerNode",):
        return True
    if len(path) < 2 or path[-1] != "resources":
        return False
    return path[-2] in (*_CONTAINERS, "spec", "podSpecOverrides")
