"""Follows one kind of object: lists it in pages, watches from there, and lists again when it must."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

import msgspec
import structlog
from msgspec import Raw, Struct, field

from fluxsched.formats.errors import FluxschedError
from fluxsched.kubernetes.client import ApiFault, Client, Status
from fluxsched.kubernetes.objects import ApiObject

T = TypeVar("T", bound=ApiObject)
T_contra = TypeVar("T_contra", bound=ApiObject, contravariant=True)

_PAGE = 500
_WATCH_SECONDS = 300
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 2.0
_LOOK_AGAIN = 2.0  # seconds between looks for a custom resource that is not defined
_GONE = 410

log = structlog.get_logger()


class Sink(Protocol[T_contra]):
    """Keys are `namespace/name`, or the name alone."""

    def put(self, key: str, item: T_contra) -> None: ...

    def drop(self, key: str) -> None: ...

    def known(self) -> Iterable[str]: ...


class _ListMeta(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class _Page(Struct):
    metadata: _ListMeta
    items: list[Raw] | None = None


class _Event(Struct, gc=False):
    type: str
    object: Raw


_decode_page = msgspec.json.Decoder(_Page).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_bare = msgspec.json.Decoder(ApiObject).decode


class Watch(Generic[T]):
    def __init__(self, client: Client, path: str, kind: type[T], sink: Sink[T], custom: bool = False) -> None:
        """A `custom` resource may be undefined, and then has no objects."""
        self._client, self._path, self._sink, self._custom = client, path, sink, custom
        self._decode: Callable[[Raw], T] = msgspec.json.Decoder(kind).decode
        self._version = ""
        self.listed = asyncio.Event()
        self.current = asyncio.Event()  # clear while changes may be missed

    async def run(self) -> None:
        """Raises FluxschedError if the account may not list the kind at all."""
        delay = _FIRST_DELAY
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._follow()
            except ApiFault as fault:
                self.current.clear()
                await self._recover(fault, is_first=delay == _FIRST_DELAY)
            except msgspec.DecodeError as fault:
                self.current.clear()
                self._version = ""
                log.warning("the API server's reply cannot be read", path=self._path, why=str(fault))
            if time.monotonic() - began > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            else:
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)

    async def _recover(self, fault: ApiFault, is_first: bool) -> None:
        if fault.status == 404 and self._custom:
            self._version = ""
            self._keep_only(set())
            await asyncio.sleep(_LOOK_AGAIN)
        elif fault.status == 403 and not self.listed.is_set():
            raise FluxschedError(f"{fault}: give it the role in docs/kubernetes/fluxsched.yaml")
        elif fault.status in (_GONE, 504):  # 504: the server's cache is behind our version
            self._version = ""
        elif is_first:
            log.warning("lost a watch; trying again", path=self._path, why=str(fault))

    async def _list(self) -> None:
        seen: set[str] = set()
        query = {"limit": str(_PAGE)}
        while True:
            page = _decode_page(await self._client.request("GET", self._path, query=query))
            seen.update(self._put(item).metadata.key for item in page.items or ())
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._version = page.metadata.resource_version
        self._keep_only(seen)

    def _keep_only(self, seen: set[str]) -> None:
        for key in [key for key in self._sink.known() if key not in seen]:
            self._sink.drop(key)
        self.listed.set()

    def _put(self, raw: Raw) -> ApiObject:
        try:
            item = self._decode(raw)
        except msgspec.ValidationError as fault:
            bare = _decode_bare(raw)
            log.warning("ignored an object", path=self._path, name=bare.metadata.key, why=str(fault))
            return bare
        self._sink.put(item.metadata.key, item)
        return item

    async def _follow(self) -> None:
        seconds = random.randint(_WATCH_SECONDS, 2 * _WATCH_SECONDS)
        query = {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        async with self._client.stream(self._path, query, seconds + 30) as chunks:
            self.current.set()
            rest = b""
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._take(_decode_event(line))

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiFault(status.code, status.message)
        item = self._put(event.object) if event.type in ("ADDED", "MODIFIED") else _decode_bare(event.object)
        if event.type == "DELETED":
            self._sink.drop(item.metadata.key)
        self._version = item.metadata.resource_version


V = TypeVar("V")


class Table(dict[str, V], Generic[T, V]):
    """A sink that keeps what `read` makes of each object, unless None, and says when that changes."""

    def __init__(self, read: Callable[[T], V | None], changed: Callable[[str], None]) -> None:
        self._read, self._changed = read, changed

    def put(self, key: str, item: T) -> None:
        value = self._read(item)
        if value is None:
            self.drop(key)
        elif value != self.get(key):
            self[key] = value
            self._changed(key)

    def drop(self, key: str) -> None:
        if self.pop(key, None) is not None:
            self._changed(key)

    def known(self) -> Iterable[str]:
        return self
