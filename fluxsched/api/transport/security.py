"""What protects a ZeroMQ endpoint."""

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from fluxsched.api.transport.keys import key_pair, public_key
from fluxsched.api.transport.users import user_id
from fluxsched.formats.errors import FluxschedError, quoted

KeySource = str | os.PathLike[str]


class Security(Struct, frozen=True):
    """A binding end needs `allowed`, the user of each public key; a connecting end needs `server`."""

    pair: tuple[bytes, bytes] | None = None
    server: bytes | None = None
    allowed: Mapping[bytes, int] = field(default_factory=dict)
    insecure: bool = False


def load_security(
    key: KeySource | None,
    server_key: KeySource | None = None,
    allow: Mapping[str, Iterable[KeySource]] | None = None,
    insecure: bool = False,
) -> Security:
    allowed = {public_key(each): user_id(user) for user, keys in (allow or {}).items() for each in keys}
    return Security(
        key_pair(key) if key else None, public_key(server_key) if server_key else None, allowed, insecure
    )


def check_endpoint(endpoint: str, security: Security, binding: bool) -> Security:
    """What this endpoint uses of `security`. A socket file needs no keys, since its mode protects it."""
    if not endpoint.startswith(("tcp://", "ipc://")):
        raise FluxschedError(f"bad endpoint {quoted(endpoint)}: write tcp://HOST:PORT or ipc://PATH")
    if security.pair and (security.allowed if binding else security.server):
        return security
    if security.insecure or (endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@")):
        return Security(insecure=True)
    raise FluxschedError(
        f"{endpoint} needs CURVE: make keys with `fluxsched keygen` and give --key and "
        f"{'--allow' if binding else '--server-key'}, or else give --insecure"
    )
