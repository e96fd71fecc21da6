"""The limit for any scheduler outside the broker: it decides nothing, and only stores and returns an R."""

from contextlib import suppress

import msgspec

from bench.broker import Connection
from fluxsched.protocol import kvs
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import STREAMING, Message, request
from fluxsched.protocol.payloads import SUCCESS, AllocRequest, AllocResponse


def _resources(job: int) -> bytes:
    """Each job's R differs, as a real one does: the KVS would store equal values only once."""
    lite = b'"R_lite":[{"rank":"0","children":{"core":"0"}}],"nodelist":["fake0"]'
    return b'{"version":1,"execution":{%s,"starttime":%d}}' % (lite, job)


def main() -> None:
    connection, read_alloc = Connection(), reader(AllocRequest)
    connection.call("service.add", {"service": "sched"})
    connection.send([request("job-manager.sched-hello", tag=1, flags=STREAMING)])
    committing: dict[int, list[tuple[Message, int, bytes]]] = {}
    tag = 2
    while True:
        outbox, asked = [], []
        for message in connection.receive():
            if message.topic == "sched.alloc":
                job = read_alloc(message.payload).id
                asked.append((message, job, _resources(job)))
            elif message.topic == "kvs.commit":
                done = committing.pop(message.tag)
                outbox += [alloc.reply(AllocResponse(job, SUCCESS, msgspec.Raw(r))) for alloc, job, r in done]
            elif message.topic == "job-manager.sched-hello":
                outbox.append(request("job-manager.sched-ready", {"mode": "unlimited"}, tag=2))
        if asked:
            committing[tag := tag + 1] = asked
            outbox.append(request("kvs.commit", kvs.commit((job, r) for _, job, r in asked), tag))
        connection.send(outbox)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
