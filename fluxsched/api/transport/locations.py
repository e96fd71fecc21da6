"""Where a daemon keeps its state, and where clients find it."""

import os
from contextlib import suppress
from pathlib import Path

SOCKET_NAME = "socket"


def default_state_dir(flux_uri: str | None = None) -> Path:
    """$FLUXSCHED_STATE_DIR; else one for the Flux instance, if there is one; else one for the user."""
    if chosen := os.environ.get("FLUXSCHED_STATE_DIR"):
        return Path(chosen)
    if flux_uri and flux_uri.startswith("local://"):
        return Path(flux_uri.removeprefix("local://")).parent / "fluxsched"
    shared = state_home() / "fluxsched"
    return own if (own := host_state_dir(shared)).exists() else shared


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")


def host_state_dir(shared: Path) -> Path:
    """For a host that shares its home folder with another, whose daemon has the usual directory."""
    return shared.with_name(f"{shared.name}-{os.uname().nodename}")


def other_host(state_dir: Path) -> str:
    """The host whose daemon last locked this directory, unless it is this one."""
    with suppress(OSError, ValueError):
        host = (state_dir / "host").read_text().strip()
        return "" if host == os.uname().nodename else host
    return ""


def find_socket(place: str | os.PathLike[str] | None = None) -> Path:
    """The socket of a state directory. By default, that of the enclosing Flux instance or else the user's."""
    if place is not None:
        return Path(place) if Path(place).is_socket() else Path(place) / SOCKET_NAME
    beside_flux = default_state_dir(os.environ.get("FLUX_URI")) / SOCKET_NAME
    return beside_flux if os.path.exists(beside_flux) else default_state_dir() / SOCKET_NAME


def short_path(path: Path, folder_fd: int) -> str:
    """A name for a socket that fits its 108 bytes, through an open descriptor of its folder if need be."""
    return str(path) if len(os.fsencode(path)) < 100 else f"/proc/self/fd/{folder_fd}/{path.name}"
