"""A daemon's command line."""

from pathlib import Path

from msgspec import Struct, field

from fluxsched.core import PolicyName


class Options(Struct, frozen=True):
    """At most one of `flux`, `connect`, `kubernetes` and `bind` is set; with none, both halves run."""

    state_dir: Path
    config: Path | None = None
    policy: PolicyName | None = None
    resources: Path | None = None
    reset_resources: bool = False
    flux: str | None = None
    replace: bool = False
    force: bool = False
    connect: str | None = None
    kubernetes: bool = False
    bind: str | None = None
    listen: str | None = None
    key: Path | None = None
    server_key: str | None = None
    allow: dict[str, list[str]] = field(default_factory=dict)
    insecure: bool = False
