"""Stands by until this replica leads, serves a term, and stands by again."""

import asyncio
from pathlib import Path

import structlog

from fluxsched.kubernetes.client import Client
from fluxsched.kubernetes.leader import Leader, NotLeading
from fluxsched.kubernetes.replica import Replica
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.kubernetes.term import Term
from fluxsched.kubernetes.wishes import Teams
from fluxsched.protocol.link import Link
from fluxsched.protocol.memory_link import MemoryLink

log = structlog.get_logger()


class KubernetesService:
    def __init__(self, state_dir: Path, settings: KubernetesSettings, teams: Teams) -> None:
        self._replica, self._settings, self._teams = Replica(state_dir), settings, teams
        self.term: Term | None = None
        self._unlinked: Term | None = None
        self._listed = asyncio.Event()

    async def run(self) -> None:
        """Until it is cancelled."""
        client = await Client.open()
        leader = Leader(client, self._settings, self._replica.identity)
        log.info("found the cluster", server=client.server, scheduler_name=self._settings.scheduler_name)
        try:
            while True:
                await leader.acquire()
                self.term = Term(client, leader, self._replica, self._settings, self._teams)
                try:
                    await self.term.run(self._offer)
                except NotLeading as fault:
                    log.warning("no longer leading", why=str(fault))
                finally:
                    self.term = self._unlinked = None
        finally:
            await leader.release()
            await client.close()

    def _offer(self, term: Term) -> None:
        self._unlinked = term
        self._listed.set()

    async def connect(self) -> Link:
        """Waits until this replica leads and has read the cluster."""
        while self._unlinked is None:
            self._listed.clear()
            await self._listed.wait()
        term, self._unlinked = self._unlinked, None
        return MemoryLink(term.attach, "this replica no longer leads")

    def set_teams(self, teams: Teams) -> None:
        if teams != self._teams:
            self._teams = teams
            if self.term:
                self.term.set_teams(teams)
