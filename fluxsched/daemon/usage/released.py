"""Reads the totals that release 0.1 kept for each user in the embedded manager's store."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from math import log
from pathlib import Path

import msgspec

from fluxsched.daemon.usage.meter import Balance, Payer, Span
from fluxsched.formats.errors import FluxschedError


class _Account(msgspec.Struct):
    since: float
    core_seconds: float = 0.0
    gpu_seconds: float = 0.0
    decayed: float = 0.0  # core-seconds, with the GPUs weighed in
    jobs: int = 0
    nodes: int = 0
    cores: int = 0
    gpus: int = 0


def released_usage(
    path: Path, team_of: Callable[[int], str], half_life: float
) -> tuple[list[Span], dict[Payer, Balance]]:
    """The totals have no dates, so they count at the time of their last change. The file stays as it is."""
    if not path.exists():
        return [], {}
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            rows = db.execute("SELECT key, body FROM parts WHERE name = 'accounts'").fetchall()
        accounts = {int(user): msgspec.json.decode(body, type=_Account) for user, body in rows}
    except (sqlite3.Error, ValueError) as fault:
        raise FluxschedError(f"cannot read the usage in {path}: {fault}") from None
    spans, balances = [], {}
    for user, old in accounts.items():
        payer = (team_of(user), user)
        spans.append(Span(*payer, old.since, old.since, old.core_seconds, old.gpu_seconds, old.jobs))
        mean = old.decayed * log(2) / half_life
        balances[payer] = Balance(old.since, old.nodes, 1000 * old.cores, 1000 * old.gpus, mean_cores=mean)
    return spans, balances
