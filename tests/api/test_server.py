import asyncio
import json
import os
import socket
import sys

import pytest

from fluxsched.api.schema.rpc import MAX_LINE, ApiError, Code, Later, Method, Params
from fluxsched.api.server.server import Server
from fluxsched.api.server.unix_listener import UnixListener
from fluxsched.client import AsyncClient
from tests.daemon.running import rpc


class Text(Params):
    text: str = ""
    times: int = 1


ECHO = Method("echo", Text, str)


class Toy:
    def __init__(self, path):
        self.path, self.waiting, self.writers = path, [], []
        self.server = Server()
        self.server.add(
            {
                ECHO: lambda caller, params: params.text * params.times,
                Method("later", Text, str): self.later,
                Method("slow", Text, str): lambda caller, params: asyncio.sleep(0.01, params.text),
                Method("fail", Text, str): lambda caller, params: 1 / 0,
                Method("who", Text, int): lambda caller, params: caller.user,
                Method("boss", Text, int, owner_only=True): lambda caller, params: 1,
            }
        )

    def later(self, caller, params):
        self.waiting.append(Later())
        return self.waiting[-1]

    async def send(self, *messages):
        reader, writer = await asyncio.open_unix_connection(self.path, limit=2**26)
        writer.writelines(
            each if isinstance(each, bytes) else json.dumps(each).encode() + b"\n" for each in messages
        )
        self.writers.append(writer)
        return reader, writer

    async def exchange(self, *messages):
        """As `socat` does: write, close that side, and read to the end."""
        reader, writer = await self.send(*messages)
        writer.write_eof()
        return [json.loads(line) for line in (await asyncio.wait_for(reader.read(), 20)).splitlines()]


@pytest.fixture
async def toy(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("s") / "socket")
    listener = UnixListener(toy.server, toy.path)
    await listener.start()
    yield toy
    for writer in toy.writers:
        writer.transport.abort()
    toy.server.close()
    listener.close()
    await asyncio.sleep(0)


async def soon(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def test_pipelined_requests_are_answered_in_order(toy):
    requests = [rpc("slow" if n % 400 == 0 else "echo", n, text=str(n)) for n in range(1000)]
    assert [(each["id"], each["result"]) for each in await toy.exchange(*requests)] == [
        (n, str(n)) for n in range(1000)
    ]


async def test_a_waiting_request_holds_up_nothing_and_outlasts_a_half_close(toy):
    reader, writer = await toy.send(rpc("later", "a"), rpc("echo", "b"))
    writer.write_eof()
    assert json.loads(await reader.readline())["id"] == "b"
    toy.waiting[0].resolve("now")
    assert json.loads(await reader.read()) == {"jsonrpc": "2.0", "id": "a", "result": "now"}


async def test_a_client_that_dies_while_it_waits_is_forgotten(toy):
    _, writer = await toy.send(rpc("later"))
    await soon(lambda: toy.waiting)
    writer.close()
    await soon(lambda: not toy.server.connections)


async def test_batches_and_notifications(toy):
    note = {"jsonrpc": "2.0", "method": "echo"}
    batch, empty = await toy.exchange([rpc("slow", 1, text="x"), note, 5, rpc("nope", 2)], [note], note, [])
    assert [(each["id"], each.get("result") or each["error"]["code"]) for each in batch] == [
        (1, "x"),
        (None, Code.INVALID_REQUEST),
        (2, Code.NO_METHOD),
    ]
    assert empty["error"]["code"] == Code.INVALID_REQUEST


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b"hello", Code.PARSE),
        (b'{"jsonrpc":"2.0","id":1,"method":"echo","params":{"text":"\xff"}}', Code.PARSE),
        pytest.param(b"[" * 100_000, Code.PARSE, id="deep"),
        (b"5", Code.INVALID_REQUEST),
        (b'{"id":1,"method":"echo"}', Code.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","id":[],"method":"echo"}', Code.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","method":1}', Code.INVALID_REQUEST),
        (b'{"jsonrpc":"2.0","id":1,"method":"echo","params":["x"]}', Code.INVALID_PARAMS),
        (b'{"jsonrpc":"2.0","id":1,"method":"echo","params":{"txet":"x"}}', Code.INVALID_PARAMS),
        (b'{"jsonrpc":"2.0","id":null,"method":"fail"}', Code.INTERNAL),
        pytest.param(b"x" * (MAX_LINE + 1), Code.INVALID_REQUEST, id="long"),
    ],
)
async def test_rubbish_gets_an_error_and_the_connection_goes_on(toy, line, code):
    error, reply = await toy.exchange(line + b"\n", rpc("echo", text="ok"))
    assert error["error"]["code"] == code and reply["result"] == "ok"


async def test_a_mark_blank_lines_crlf_and_no_last_newline_are_read(toy):
    line = json.dumps(rpc("echo", text="é"), ensure_ascii=False).encode()
    replies = await toy.exchange(b"\xef\xbb\xbf" + line + b"\r\n\r\n\n  " + line)
    assert [each["result"] for each in replies] == ["é", "é"]


async def test_an_endless_line_is_dropped(toy):
    _, writer = await toy.send()
    with pytest.raises(ConnectionError):
        for _ in range(100):
            writer.write(b"x" * 2**20)
            await writer.drain()


async def test_a_client_that_never_reads_costs_little_and_is_dropped(toy, monkeypatch):
    monkeypatch.setattr("fluxsched.api.server.unix_listener._CONGESTED_SECONDS", 0.3)
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.connect(str(toy.path))
        deaf.sendall((json.dumps(rpc("echo", text="x", times=2**20)) + "\n").encode() * 500)
        await soon(lambda: any(each.congested for each in toy.server.connections))
        (connection,) = toy.server.connections
        assert len(connection.inbox) > 490
        assert (await toy.exchange(rpc("echo", text="ok")))[0]["result"] == "ok"
        await soon(lambda: connection.closed)


async def test_nothing_is_acknowledged_when_the_commit_fails(toy):
    def fail():
        raise ApiError(Code.STORAGE, "the disk is full")

    toy.server.commit = fail
    single, (batched,) = await toy.exchange(rpc("echo"), [rpc("echo")])
    assert single["error"] == batched["error"] == {"code": Code.STORAGE, "message": "the disk is full"}


async def test_the_socket_is_private_even_under_a_long_path(toy, tmp_path):
    (folder := tmp_path / ("deep" * 40)).mkdir()
    listener = UnixListener(toy.server, folder / "socket")
    await listener.start()
    assert (folder / "socket").stat().st_mode & 0o777 == 0o600
    async with AsyncClient(folder) as client:
        assert await client.call(ECHO, Text("ab", 2)) == "abab"
    listener.close()


GUEST = """
import os, socket, sys
os.setuid(4321)
client = socket.socket(socket.AF_UNIX)
client.connect("socket")
client.sendall(sys.argv[1].encode() + b"\\n")
print(client.recv(9999).decode())
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
async def test_the_kernel_names_the_user(toy):
    toy.path.chmod(0o666)
    toy.path.parent.chmod(0o711)
    batch = json.dumps([rpc("who"), rpc("boss")])
    guest = await asyncio.create_subprocess_exec(
        sys.executable, "-c", GUEST, batch, cwd=toy.path.parent, stdout=-1
    )
    who, boss = json.loads((await guest.communicate())[0])
    assert who["result"] == 4321 and boss["error"]["code"] == Code.FORBIDDEN
