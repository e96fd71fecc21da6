"""The process that forks keepers when its user's jobs get resources, and clears up after dead ones."""

import asyncio
import fcntl
import gc
import os
import signal
import sys
import time
import traceback
from contextlib import suppress

from fluxsched.api.client.launchers import Post, try_lock
from fluxsched.api.schema.batch_messages import POLL, REPORT, Demand, Poll, Report
from fluxsched.api.schema.rpc import ApiError, Code, Unreachable
from fluxsched.launcher import remains
from fluxsched.launcher.keeper import Keeper, client_for
from fluxsched.runner.supervisor import ENDING_SIGNALS

_POLL, _POLL_FOR_ORPHANS = 30.0, 0.25
_LINGER = 10.0  # seconds without work, after which one that was started on demand leaves
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def _log(text: str) -> None:
    with suppress(OSError):
        print(f"{time.strftime('%F %T')} {text}", file=sys.stderr, flush=True)


class Launcher:
    def __init__(self, post: Post, held_lock: int | None = None) -> None:
        """One that was started on demand is handed the lock, and leaves when there is nothing to do."""
        self._post, self._on_demand = post, held_lock is not None
        self._folder = post.folder
        self._lock = post.open("lock") if held_lock is None else held_lock
        self._client = client_for(post)
        self._loop = asyncio.new_event_loop()
        self._alive = os.pipe()

    def run(self) -> None:
        """Until SIGTERM. Running jobs go on."""
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # keepers are not waited for
        for signum in ENDING_SIGNALS:
            signal.signal(signum, self._stop)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(self._lock, False)
        if not try_lock(self._lock):
            _log("another launcher is at work; this one takes over when that leaves")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.ftruncate(self._lock, 0)
        os.pwrite(self._lock, b"%d\n" % os.getpid(), 0)
        gc.freeze()  # so that keepers go on sharing its memory
        self._serve()
        os.write(self._alive[1], b".")

    def _stop(self, signum: int, frame: object) -> None:
        os.write(self._alive[1], b".")
        os._exit(0)

    def _serve(self) -> None:
        timeout, pause = 0.0, _FIRST_PAUSE
        idle_at = leave_at = None
        while self._folder.exists() and not self._post.is_gone:
            try:
                demand = self._loop.run_until_complete(self._poll(timeout))
            except (Unreachable, ApiError) as fault:
                if isinstance(fault, ApiError) and fault.code != Code.STORAGE:
                    raise
                if idle_at and self._leaves(idle_at):
                    return
                if pause == _FIRST_PAUSE:
                    _log(f"waiting for the daemon: {fault}")
                time.sleep(pause)
                timeout, pause, idle_at = 0.0, min(2 * pause, _LONGEST_PAUSE), None
                continue
            for _ in range(demand.keepers):
                self._fork_keeper()
            timeout, pause = _POLL_FOR_ORPHANS if demand.orphans else _POLL, _FIRST_PAUSE
            idle_at, now = demand.idle_at and min(demand.idle_at, time.time()), time.monotonic()
            leave_at = (leave_at or now + _LINGER) if idle_at and self._on_demand else None
            if idle_at and leave_at:
                if leave_at <= now and self._leaves(idle_at):
                    return
                timeout = max(_POLL_FOR_ORPHANS, leave_at - now)

    def _leaves(self, idle_at: float) -> bool:
        """Whoever has new work touches `wanted` and then tries the lock, so one of the two sees the other."""
        if not self._on_demand:
            return False
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        with suppress(FileNotFoundError):
            return not ((self._folder / "wanted").stat().st_mtime >= idle_at and try_lock(self._lock))
        return True

    async def _poll(self, timeout: float) -> Demand:
        demand = await self._client.call(POLL, Poll(self._post.host, timeout))
        # Whether a keeper is dead is settled first: only then is its receipt there, if it wrote one.
        lost = {claim for claim in demand.orphans if not remains.is_alive(remains.keeper_of(claim))}
        for receipt in [each for each in self._folder.glob("*.receipt") if not remains.is_alive(each.stem)]:
            for report in remains.read_receipt(receipt):
                await self._client.call(REPORT, report)
                lost.discard(report.claim)
            receipt.unlink()
        for claim in lost:
            if remains.kill_leftovers(keeper := remains.keeper_of(claim)):
                _log(f"keeper {keeper} has died, and its job's attempt is lost")
                await self._client.call(REPORT, Report(self._post.host, claim))
        return demand

    def _fork_keeper(self) -> None:
        try:
            if os.fork():
                return
        except OSError as fault:  # the daemon takes the job's resources back in a while
            return _log(f"cannot start a keeper: {fault.strerror}")
        try:
            os.close(self._lock)
            os.close(self._alive[1])
            for signum in ENDING_SIGNALS:
                signal.signal(signum, signal.SIG_DFL)
            os.setsid()
            asyncio.run(Keeper(self._post, self._alive[0]).run())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
