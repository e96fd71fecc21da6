"""What every Flux module answers, for `flux ping sched` and `flux module stats sched`."""

import errno
import resource
from typing import Any

from fluxsched.formats.errors import FormatError
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import Message

_RUSAGE = ("maxrss", "minflt", "majflt", "inblock", "oublock", "nvcsw", "nivcsw", "utime", "stime")
_ID_LENGTH = 8  # of each hop in a route

_read_object = reader(dict[str, Any])


def ping(request: Message) -> Message:
    try:
        echo = _read_object(request.payload)
    except FormatError as fault:
        return request.refuse(errno.EPROTO, str(fault))
    hops = [hop.rstrip(b"\0").decode(errors="replace")[:_ID_LENGTH] for hop in reversed(request.routes)]
    route = "!".join([*hops, "fluxsched"])
    return request.reply(
        echo | {"route": route, "userid": request.user, "rolemask": request.roles, "rank": 0}
    )


def rusage(request: Message) -> Message:
    used = resource.getrusage(resource.RUSAGE_SELF)
    return request.reply({name: getattr(used, f"ru_{name}") for name in _RUSAGE})
