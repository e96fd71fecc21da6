"""The limit for any scheduler outside the broker: it stores and returns the same R for every alloc."""

from contextlib import suppress

import msgspec

from bench.broker import Connection
from fluxsched.protocol import kvs
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import STREAMING, Message, request
from fluxsched.protocol.payloads import SUCCESS, AllocRequest, AllocResponse

_R = b'{"version":1,"execution":{"R_lite":[{"rank":"0","children":{"core":"0"}}],"nodelist":["fake0"]}}'


def main() -> None:
    connection, read_alloc = Connection(), reader(AllocRequest)
    connection.call("service.add", {"service": "sched"})
    connection.send([request("job-manager.sched-hello", tag=1, flags=STREAMING)])
    committing: dict[int, list[tuple[Message, int]]] = {}
    tag = 2
    while True:
        outbox, asked = [], []
        for message in connection.receive():
            if message.topic == "sched.alloc":
                asked.append((message, read_alloc(message.payload).id))
            elif message.topic == "kvs.commit":
                done = committing.pop(message.tag)
                outbox += [alloc.reply(AllocResponse(job, SUCCESS, msgspec.Raw(_R))) for alloc, job in done]
            elif message.topic == "job-manager.sched-hello":
                outbox.append(request("job-manager.sched-ready", {"mode": "unlimited"}, tag=2))
        if asked:
            committing[tag := tag + 1] = asked
            outbox.append(request("kvs.commit", kvs.commit((job, _R) for _, job in asked), tag))
        connection.send(outbox)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
