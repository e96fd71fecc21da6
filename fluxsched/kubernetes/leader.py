"""Leader election through a Lease, with the rules of Kubernetes' own components.

No clocks are compared between hosts: a Lease has expired once it has stood unchanged for its whole duration,
and the leader stops writing after two thirds of that.
"""

import asyncio
import time
from contextlib import suppress
from math import inf
from typing import Any

import msgspec
import structlog

from fluxsched.formats.errors import FluxschedError
from fluxsched.kubernetes.client import ApiFault, Client
from fluxsched.kubernetes.objects import timestamp
from fluxsched.kubernetes.settings import KubernetesSettings

_SAFE_PART = 2 / 3
_TRIES_IN_A_LEASE = 8
_RELEASE_SECONDS = 2.0
_FIRST_PATIENCE = 10.0  # seconds for a server that has never answered, before its address is taken as wrong

log = structlog.get_logger()


class NotLeading(FluxschedError):
    pass


class Leader:
    def __init__(self, client: Client, settings: KubernetesSettings, identity: str) -> None:
        self._client, self._identity = client, identity
        self._name, self._seconds = settings.scheduler_name, settings.lease_seconds
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{settings.lease_namespace}/leases"
        self._lease: dict[str, Any] | None = None  # as last seen
        self._seen_at = self._safe_until = -inf
        self._renewed = asyncio.Event()

    @property
    def holder(self) -> str:
        return str(self._spec.get("holderIdentity") or "")

    @property
    def _spec(self) -> dict[str, Any]:
        return (self._lease or {}).get("spec") or {}

    @property
    def _expiry(self) -> float:
        return self._seen_at + float(self._spec.get("leaseDurationSeconds") or 0)

    async def until_safe(self) -> None:
        """Await this before each write. It waits while the Lease may have passed to another replica."""
        while time.monotonic() >= self._safe_until:
            self._renewed.clear()
            await self._renewed.wait()

    async def acquire(self) -> None:
        """Raises FluxschedError if the first contact shows a wrong address or account."""
        began, said = time.monotonic(), ""
        while True:
            try:
                if await self._try():
                    log.info("leading", lease=self._name, identity=self._identity)
                    return
                news = f"{self.holder} leads"
            except ApiFault as fault:
                news = str(fault)
                hopeless = fault.status in (401, 403, 404) or time.monotonic() - began > _FIRST_PATIENCE
                if self._lease is None and hopeless:
                    raise FluxschedError(f"cannot take the Lease {self._name}: {fault}") from None
            if news != said:
                log.info("standing by", why=news)
                said = news
            pause, left = self._seconds / _TRIES_IN_A_LEASE, self._expiry - time.monotonic()
            await asyncio.sleep(left if 0 < left < pause else pause)

    async def hold(self) -> None:
        """Raises NotLeading once another replica has had the Lease. A mere lapse ends nothing."""
        while True:
            await asyncio.sleep(self._seconds / _TRIES_IN_A_LEASE)
            with suppress(ApiFault, TimeoutError):
                async with asyncio.timeout(self._seconds / 3):
                    began, exists = time.monotonic(), await self._read()
                    if self.holder != self._identity:
                        self._safe_until = -inf
                        raise NotLeading(f"{self.holder or 'another replica'} has taken the Lease")
                    await self._renew(self._spec, exists, began)

    async def release(self) -> None:
        """So that another replica need not wait."""
        self._safe_until = -inf
        if self.holder == self._identity:
            with suppress(ApiFault, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self._read()
                    if self.holder == self._identity:
                        await self._write(self._spec | {"holderIdentity": ""})

    async def _try(self) -> bool:
        began, exists = time.monotonic(), await self._read()
        spec = self._spec
        if self.holder != self._identity:
            if self.holder and time.monotonic() < self._expiry:
                return False
            spec = {
                "holderIdentity": self._identity,
                "acquireTime": timestamp(time.time(), "microseconds"),
                "leaseTransitions": spec.get("leaseTransitions", -1) + 1,
            }
        await self._renew(spec, exists, began)
        return True

    async def _renew(self, spec: dict[str, Any], exists: bool, began: float) -> None:
        now = timestamp(time.time(), "microseconds")
        await self._write(spec | {"leaseDurationSeconds": self._seconds, "renewTime": now}, exists)
        self._safe_until = began + _SAFE_PART * self._seconds
        self._renewed.set()

    async def _read(self) -> bool:
        """A deleted Lease is remembered, since its holder may not have noticed yet."""
        try:
            self._note(await self._client.request("GET", f"{self._leases}/{self._name}"))
        except ApiFault as fault:
            if fault.status == 404:
                return False
            raise
        return True

    async def _write(self, spec: dict[str, Any], exists: bool = True) -> None:
        """The version in the metadata makes it fail if another replica wrote first."""
        if exists:
            assert self._lease
            method, path, lease = "PUT", f"{self._leases}/{self._name}", self._lease
        else:
            method, path, lease = "POST", self._leases, {"metadata": {"name": self._name}}
        self._note(await self._client.request(method, path, lease | {"spec": spec}))

    def _note(self, reply: bytes) -> None:
        before, self._lease = self._spec, msgspec.json.decode(reply)
        if self._spec != before:
            self._seen_at = time.monotonic()
