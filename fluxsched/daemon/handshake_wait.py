"""Lets a client's request wait for a handshake that is under way, where it would else be refused.

A job manager counts the scheduler as ready a moment before the scheduler hears so.
"""

import asyncio
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from fluxsched.api.schema.rpc import Caller, Handler, Handlers

if TYPE_CHECKING:
    from fluxsched.daemon.service.scheduler import SchedulerService

_PATIENCE = 5.0


def after_handshake(scheduler: "SchedulerService", handlers: Handlers) -> Handlers:
    return {method: partial(_call, scheduler, handler) for method, handler in handlers.items()}


def _call(scheduler: "SchedulerService", handler: Handler[Any, Any], caller: Caller, params: object) -> Any:
    return _call_later(scheduler, handler, caller, params) if scheduler.greeting else handler(caller, params)


async def _call_later(
    scheduler: "SchedulerService", handler: Handler[Any, Any], caller: Caller, params: object
) -> Any:
    with suppress(TimeoutError):
        await asyncio.wait_for(scheduler.ready.wait(), _PATIENCE)
    result = handler(caller, params)
    return await result if isawaitable(result) else result
