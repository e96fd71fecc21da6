"""Requests to the API server. `kubernetes_asyncio` finds it and the credentials; replies stay raw bytes."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import structlog
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from fluxsched.formats.errors import FluxschedError
from fluxsched.protocol.message import shown

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
UNREACHABLE = 0  # in place of an HTTP status

_REQUEST_SECONDS = 30.0
_CREDENTIALS_SECONDS = 60.0
_LONGEST_RETRY_AFTER = 30.0
_MOST_CONNECTIONS = 64

log = structlog.get_logger()


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class Status(msgspec.Struct):
    """The server's account of a failure."""

    code: int = 0
    message: str = ""
    details: _Details | None = None


class ApiFault(FluxschedError):
    def __init__(self, status: int, message: str, for_budget: bool = False) -> None:
        super().__init__(shown(message))
        self.status = status
        self.for_budget = for_budget  # a disruption budget forbids the eviction

    @property
    def is_passing(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (UNREACHABLE, 401) or self.status >= 500


def _fault(status: int, body: bytes) -> ApiFault:
    try:
        said = msgspec.json.decode(body, type=Status)
    except msgspec.DecodeError:
        said = Status(message=body[:200].decode(errors="replace").strip())
    causes = said.details.causes if said.details else []
    for_budget = any(cause.reason == "DisruptionBudget" for cause in causes)
    return ApiFault(status, said.message or f"HTTP status {status}", for_budget)


async def _load_configuration() -> Configuration:
    """As kubectl does: $KUBECONFIG, ~/.kube/config, or else the pod's service account."""
    found = Configuration()
    path = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
    has_file = any(Path(each).expanduser().is_file() for each in path.split(os.pathsep))
    if not has_file and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise FluxschedError(
            f"cannot find a Kubernetes cluster: there is no kubeconfig at {path}, and this is not a pod. "
            "Set KUBECONFIG"
        )
    try:
        if has_file:
            await config.load_kube_config(path, client_configuration=found, persist_config=False)
        else:
            config.load_incluster_config(found)
    except Exception as fault:  # the library lets any error of a file or a plugin through
        source = f"the kubeconfig {path}" if has_file else "the pod's service account"
        raise FluxschedError(f"cannot read {source}: {shown(str(fault))}") from None
    found.disable_strict_ssl_verification = True  # kubectl takes the older clusters' certificates too
    # aiohttp would read the environment and ~/.netrc again for each request, in a thread.
    found.trust_env = False
    found.proxy = found.proxy or _proxy_for(str(found.host))
    return found


def _proxy_for(server: str) -> str | None:
    url = urlsplit(server)
    return None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)


class Client:
    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._session = self._new_session()
        self._retired: list[aiohttp.ClientSession] = []
        self._loaded_at = time.monotonic()

    @classmethod
    async def open(cls) -> "Client":
        return cls(await _load_configuration())

    @property
    def server(self) -> str:
        return str(self._configuration.host)

    def _new_session(self) -> aiohttp.ClientSession:
        try:
            return RESTClientObject(self._configuration, maxsize=_MOST_CONNECTIONS).pool_manager
        except OSError as fault:
            raise FluxschedError(f"cannot use the certificates for {self.server}: {fault}") from None

    async def close(self) -> None:
        for session in (self._session, *self._retired):
            await session.close()

    async def _renew_credentials(self, rejected: bool) -> None:
        """Tokens and certificates rotate. Watches go on in the old session, so it is closed later."""
        self._loaded_at = time.monotonic()
        try:
            self._configuration = await _load_configuration()
            if rejected and self._configuration.cert_file:
                self._retired.append(self._session)
                self._session = self._new_session()
                if len(self._retired) > 1:
                    await self._retired.pop(0).close()
        except FluxschedError as fault:
            log.warning("going on with the old credentials", why=str(fault))

    @asynccontextmanager
    async def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: bytes | None,
        content_type: str,
        seconds: float,
        before_each_try: Callable[[], Awaitable[None]] | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. It waits out a 429, and answers a 401 with fresh credentials."""
        if time.monotonic() - self._loaded_at > _CREDENTIALS_SECONDS:
            await self._renew_credentials(rejected=False)
        renewed = False
        while True:
            if before_each_try:
                await before_each_try()
            known = self._configuration
            headers = {"Accept": JSON, "Content-Type": content_type, "User-Agent": "fluxsched"}
            if token := known.api_key.get("BearerToken"):
                headers["Authorization"] = token.strip()
            try:
                async with self._session.request(
                    method,
                    self.server + path,
                    params=query,
                    data=body,
                    headers=headers,
                    skip_auto_headers=("Accept-Encoding",),
                    proxy=known.proxy,
                    server_hostname=known.tls_server_name,
                    timeout=aiohttp.ClientTimeout(total=seconds),
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    fault = _fault(response.status, await response.read())
            except (aiohttp.ClientError, OSError) as cause:
                why = str(cause) or type(cause).__name__
                raise ApiFault(UNREACHABLE, f"no answer from {self.server}: {why}") from None
            if fault.status == 429 and not fault.for_budget:
                await asyncio.sleep(_retry_after(response))
            elif fault.status == 401 and not renewed:
                renewed = True
                if known is self._configuration:
                    await self._renew_credentials(rejected=True)
            else:
                raise fault

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = JSON,
        query: Mapping[str, str] = {},
        before_each_try: Callable[[], Awaitable[None]] | None = None,
    ) -> bytes:
        """Raises ApiFault."""
        data = None if body is None else msgspec.json.encode(body)
        async with self._exchange(
            method, path, query, data, content_type, _REQUEST_SECONDS, before_each_try
        ) as response:
            return await response.read()

    @asynccontextmanager
    async def stream(
        self, path: str, query: Mapping[str, str], seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The chunks of a long reply, as they come. Raises ApiFault."""
        async with self._exchange("GET", path, query, None, JSON, seconds, None) as response:
            yield response.content.iter_any()


def _retry_after(response: aiohttp.ClientResponse) -> float:
    with suppress(ValueError):
        return min(max(0.1, int(response.headers.get("Retry-After", ""))), _LONGEST_RETRY_AFTER)
    return 1.0
