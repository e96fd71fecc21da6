"""Flux's private mode for the clients' methods: a guest sees their own jobs, and nothing of the others'.

A method that is not named here is refused to such a guest, so a new one starts out private.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handler, Method
from fluxsched.api.server.server import Server
from fluxsched.daemon.links.flux_gateway import BrokerCall
from fluxsched.fluxion.access import Access, without_job_ids

# The job manager's own methods only say that they are not served here.
_OPEN = {"names", "drained", *(method.name for method in api.METHODS)} - {"job", "jobs", "usage"}
_WHOLE_PLAN = 2**16


class Privacy:
    def __init__(
        self, server: Server, access: Callable[[], Access], user_of: Callable[[int], Awaitable[int | None]]
    ) -> None:
        """Guards the methods that the server has now. `user_of` tells whose job an id is."""
        self._access, self._user_of = access, user_of
        self._handlers = {name: route[1] for name, route in server.routes.items()}
        for name, (decode, _, owner_only) in list(server.routes.items()):
            if name not in _OPEN:
                server.routes[name] = decode, partial(self._guard, name), owner_only

    def _guard(self, name: str, caller: Caller, params: Any) -> Any:
        access = self._access()
        roles = caller.roles if isinstance(caller, BrokerCall) else None
        if caller.is_owner or not access.restricts(caller.user, roles):
            return self._handlers[name](caller, params)
        if name not in _OWN_PART:
            raise ApiError(Code.FORBIDDEN, f"Flux is in private mode, so {name} is for its administrators")
        return _OWN_PART[name](self, caller, params)

    async def _call(self, method: Method[Any, Any], caller: Caller, params: object) -> Any:
        handler: Handler[Any, Any] = self._handlers[method.name]
        result = handler(caller, params)
        return await result if isawaitable(result) else result

    async def _own(self, caller: Caller, jobs: list[int]) -> list[int]:
        return [job for job in jobs if await self._user_of(job) == caller.user]

    async def _check_own(self, caller: Caller, job: int) -> None:
        if not await self._own(caller, [job]):
            raise ApiError(Code.NOT_FOUND, "you have no such job, and Flux's private mode hides the others")

    async def job(self, caller: Caller, wish: api.JobRef) -> Any:
        await self._check_own(caller, wish.id)
        return await self._call(api.JOB, caller, wish)

    async def jobs(self, caller: Caller, wish: api.JobFilter) -> Any:
        if wish.user not in (None, caller.user):
            return api.Jobs([])
        return await self._call(api.JOBS, caller, replace(wish, user=caller.user))

    async def why(self, caller: Caller, wish: wire.AnyJob) -> wire.Why:
        await self._check_own(caller, wish.id)
        why: wire.Why = await self._call(wire.WHY, caller, wish)
        why.running, why.ahead = await self._own(caller, why.running), await self._own(caller, why.ahead)
        if why.state != "pending":  # a waiting job's reason names only the dependencies that it was given
            why.reason = without_job_ids(why.reason)
        return why

    async def plan(self, caller: Caller, wish: wire.PlanWish) -> wire.Plan:
        plan: wire.Plan = await self._call(wire.PLAN, caller, replace(wish, limit=_WHOLE_PLAN))
        for rows in (plan.running, plan.waiting):
            rows[:] = [row for row in rows if row.user == caller.user][: wish.limit]
        _hide_users(plan.reservations, caller)
        return plan

    async def reservations(self, caller: Caller, wish: api.Nothing) -> wire.Reservations:
        found: wire.Reservations = await self._call(wire.RESERVATIONS, caller, wish)
        _hide_users(found.reservations, caller)
        return found

    async def gangs(self, caller: Caller, wish: api.Nothing) -> wire.Gangs:
        found: wire.Gangs = await self._call(wire.GANGS, caller, wish)
        return wire.Gangs([gang for gang in found.gangs if gang.user == caller.user])

    async def graph(self, caller: Caller, wish: wire.GraphWish) -> wire.Graph:
        own = {job.id for job in (await self.jobs(caller, api.JobFilter())).jobs}
        graph: wire.Graph = await self._call(wire.GRAPH, caller, wish)
        for node in graph.nodes:
            node.holders = [each if each.id in own else replace(each, id=None) for each in node.holders]
        return graph

    async def status(self, caller: Caller, wish: api.Nothing) -> wire.Status:
        states = [job.state for job in (await self.jobs(caller, api.JobFilter())).jobs]
        status: wire.Status = await self._call(wire.STATUS, caller, wish)
        status.waiting, status.paused = states.count("pending"), states.count("paused")
        status.running = len(states) - status.waiting
        return status


def _hide_users(reservations: list[wire.Reservation], caller: Caller) -> None:
    """To anybody who may not use it, a reservation is like maintenance."""
    for each in reservations:
        each.users = [user for user in each.users if user == caller.user]


_OWN_PART: dict[str, Callable[..., Any]] = {
    name: getattr(Privacy, name)
    for name in ("job", "jobs", "why", "plan", "reservations", "gangs", "graph", "status")
}
