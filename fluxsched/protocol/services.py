"""Claims the `sched` and `feasibility` services on a Flux broker, unloading Flux's own scheduler if asked."""

import errno
from collections.abc import Callable

import structlog
from msgspec import Struct

from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import Message
from fluxsched.protocol.rpc import Rpc

_SERVICES = ("sched", "feasibility")

log = structlog.get_logger()


class Taken(FluxschedError):
    """Another scheduler has the place."""

    def __init__(self, what: str, may_replace: bool) -> None:
        remedy = "add --replace to unload it, or stop it" if may_replace else "stop it first"
        super().__init__(f"another scheduler has {what}: {remedy}")


class _Module(Struct):
    name: str
    services: list[str] = []


class _Modules(Struct):
    mods: list[_Module] = []


_read_modules = reader(_Modules)


def scheduler_modules(listing: bytes | None) -> list[str]:
    """Those in a response to `module.list` that make up Flux's own scheduler, in the order to unload them."""
    # A scheduler that is a process, like this one, has its services listed under the broker's own socket.
    modules = [each for each in _read_modules(listing).mods if not each.name.startswith("connector-")]
    serving = [each.name for each in modules if {each.name, *each.services}.intersection(_SERVICES)]
    # Fluxion's resource module serves neither, but holds the one acquire. It goes after its users.
    return serving + [each.name for each in modules if each.name == "sched-fluxion-resource"]


def register(rpc: Rpc, replace: bool, done: Callable[[], None]) -> None:
    def add(services: tuple[str, ...]) -> None:
        def added(response: Message) -> None:
            if response.aux == errno.EEXIST:
                raise Taken(f"Flux's {services[0]} service", not replace)
            if response.aux:
                raise FluxschedError(
                    f"Flux refused the {services[0]} service ({response.error_text}): run as its owner"
                )
            add(services[1:])

        if services:
            rpc.call("service.add", {"service": services[0]}, added)
        else:
            done()

    def remove(names: list[str]) -> None:
        def removed(response: Message) -> None:
            if response.aux not in (0, errno.ENOENT):
                raise FluxschedError(f"cannot unload the module {names[0]}: {response.error_text}")
            log.info("unloaded a module of Flux's scheduler", module=names[0])
            remove(names[1:])

        if names:
            rpc.call("module.remove", {"name": names[0], "cancel": False}, removed)
        else:
            add(_SERVICES)

    def listed(response: Message) -> None:
        remove([] if response.aux else scheduler_modules(response.payload))

    if replace:
        rpc.call("module.list", None, listed)
    else:
        add(_SERVICES)
