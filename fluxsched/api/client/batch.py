"""The part of the asyncio client that queues batch work, and sees to it that a launcher runs."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Raw

from fluxsched.api.client.connection import DaemonConnection
from fluxsched.api.client.jobspecs import Jobspec, make_jobspec
from fluxsched.api.client.launchers import summon
from fluxsched.api.schema import batch_messages as api
from fluxsched.api.schema.batch_messages import DEFAULT_LOG, JobSet, Joined, Program
from fluxsched.api.schema.id_sets import parse_ids
from fluxsched.api.schema.messages import DEFAULT_PRIORITY
from fluxsched.api.schema.rpc import Unreachable, encode
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import format_runs, sorted_runs

Ids = int | str | Iterable[int]
"""One job, an idset such as "8-47", or what `batch` returned."""

_LOOK_AGAIN = 1.0  # seconds


def idset_of(ids: Ids) -> str:
    if isinstance(ids, int | str):
        return str(ids)
    if isinstance(ids, range) and ids.step == 1 and ids:
        return format_runs([(ids[0], ids[-1])])
    return format_runs(sorted_runs(sorted(set(ids))))


def ids_in(idset: str) -> list[int]:
    return [job_id for first, last in parse_ids(idset) for job_id in range(first, last + 1)]


def _umask() -> int:
    """Without setting it, which another thread would see."""
    return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)


def _program(command: Sequence[str], cwd: str, environment: Mapping[str, str], log: str) -> Program:
    try:
        "".join([*command, cwd, log, *environment, *environment.values()]).encode()
        return Program(list(command), cwd, dict(environment), log, _umask())
    except UnicodeEncodeError:

        def spelt(text: str) -> str:
            return os.fsencode(text).decode("latin-1")

        variables = {spelt(name): spelt(value) for name, value in environment.items()}
        return Program(list(map(spelt, command)), spelt(cwd), variables, spelt(log), _umask(), latin1=True)


def _for_batch(jobspec: Jobspec, command: Sequence[str], after: Mapping[str, Ids]) -> Jobspec:
    attributes = dict(jobspec.get("attributes") or {})
    system = dict(attributes.get("system") or {})
    if more := [{"scheme": scheme, "value": idset_of(ids)} for scheme, ids in after.items() if ids]:
        system["dependencies"] = [*system.get("dependencies", ()), *more]
    system.setdefault("job", {"name": os.path.basename(command[0]).encode(errors="replace").decode()})
    return {**jobspec, "attributes": attributes | {"system": system}}


class BatchClient(DaemonConnection):
    async def batch(
        self,
        /,
        command: Sequence[str | os.PathLike[str]],
        jobspec: Jobspec | None = None,
        *,
        array: Ids = "",
        max_running: int = 0,
        after_ok: Ids = "",
        after_fail: Ids = "",
        after_any: Ids = "",
        retries: int = 0,
        hibernate_at_limit: int = 0,
        end_together: bool = False,
        cwd: str | os.PathLike[str] = ".",
        environment: Mapping[str, str] | None = None,
        log: str = DEFAULT_LOG,
        host: str | None = None,
        priority: int = DEFAULT_PRIORITY,
        key: str | None = None,
        hold: bool = False,
        **wanted: Any,
    ) -> range:
        """Queue a command on this host, on a jobspec or on what `make_jobspec` makes of the other keywords.

        Returns the ids, once they are on disk: one, or one for each index of `array`.
        """
        if jobspec is not None and wanted:
            raise TypeError(f"give a jobspec or {', '.join(wanted)}, not both")
        if isinstance(command, str) or not command:
            raise TypeError("a command is a list of words, as for subprocess.run")
        if array != "" and not idset_of(array):
            return range(0)
        words = [os.fspath(word) for word in command]
        after = {"afterok": after_ok, "afternotok": after_fail, "afterany": after_any}
        wish = api.Batch(
            Raw(encode(_for_batch(make_jobspec(**wanted) if jobspec is None else jobspec, words, after))),
            _program(words, os.path.abspath(cwd), os.environ if environment is None else environment, log),
            await self.find_host(host), idset_of(array), max_running, retries, priority,
            key or os.urandom(16).hex(), hold, end_together, hibernate_at_limit,
        )  # fmt: skip
        post = self._post(wish.host)
        os.close(post.open("lock"))  # a launcher that could never start is an error before anything is queued
        try:
            queued = await self.call(api.BATCH, wish)
        except Unreachable:  # the key makes it safe to ask again
            queued = await self._insist(api.BATCH, wish)
        summon(post)
        return range(queued.id, queued.id + queued.count)

    async def join(
        self, ids: Ids, timeout: float | None = None, on_progress: Callable[[Joined], object] | None = None
    ) -> Joined:
        """Wait until all of these jobs have ended, through restarts of the daemon. Raises TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        wish = api.Join(idset_of(ids), timeout=0)
        joined = await self.call(api.JOIN, wish)
        while True:
            if on_progress:
                on_progress(joined)
            if not joined.progress.waiting + joined.progress.running:
                return joined
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            await self._summon(joined.unserved)
            wish.timeout = min(left, _LOOK_AGAIN / 4 if on_progress else _LOOK_AGAIN)
            joined = await self._insist(api.JOIN, wish)

    async def retry(self, ids: Ids) -> list[int]:
        """Queue again those of these batch jobs that ended badly, and what was cancelled for want of them."""
        changed = await self.call(api.RETRY, JobSet(idset_of(ids)))
        await self._summon(changed.unserved)
        return ids_in(changed.ids)

    async def cancel_many(self, ids: Ids) -> list[int]:
        """Returns those that had not ended yet."""
        return ids_in((await self.call(api.CANCEL_MANY, JobSet(idset_of(ids)))).ids)

    async def _summon(self, hosts: list[str]) -> None:
        """A launcher for those of them that are this host."""
        for host in hosts:
            with suppress(FluxschedError):
                if (post := self._post(host)).folder.exists() or host == await self.find_host():
                    summon(post)
