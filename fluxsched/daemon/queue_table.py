"""One `[queues.NAME]` table of the configuration."""

from typing import Annotated

from msgspec import Meta, Struct

from fluxsched.core import PolicyName, QueueSpec
from fluxsched.formats.attributes import MAX_NAME
from fluxsched.formats.constraint import parse_constraint
from fluxsched.formats.duration import bounded
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.requires import parse_requires


class QueueTable(Struct, frozen=True, forbid_unknown_fields=True):
    """What is left out is as in `[scheduler]`."""

    nodes: str = ""  # a hostlist; by default all
    requires: str = ""  # as in `submit --requires`
    policy: PolicyName | None = None
    reservation_depth: Annotated[int, Meta(ge=1)] | None = None
    exclusive: bool | None = None
    backfill_depth: Annotated[int, Meta(ge=0)] | None = None
    max_time_limit: Annotated[float, Meta(ge=0, le=1e12)] = 0.0

    def spec(self, name: str) -> QueueSpec:
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise FormatError(f"queues: a name has 1 to {MAX_NAME} visible characters, unlike {quoted(name)}")
        try:
            terms = [{"hostlist": [self.nodes]}] if self.nodes else []
            terms += [parse_requires(self.requires)] if self.requires else []
            nodes = parse_constraint({"and": terms}) if terms else None
        except FormatError as fault:
            raise FormatError(f"queues.{name}: {fault}") from None
        longest = bounded(self.max_time_limit)
        return QueueSpec(
            name,
            nodes,
            self.policy,
            self.reservation_depth,
            self.exclusive,
            longest,
            backfill_depth=self.backfill_depth,
        )
