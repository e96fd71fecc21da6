"""Runs one trace under several policies, each in a process of its own, with a progress bar."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from fluxsched.core.model.events import Inventory
from fluxsched.core.model.settings import Settings
from fluxsched.formats.errors import FluxschedError
from fluxsched.replay.simulator import Outcome, Simulator
from fluxsched.replay.trace import Trace

_inherited: list[Callable[[int], Outcome]] = []  # forked workers find the trace here, without a copy


def _work(number: int) -> Outcome:
    return _inherited[-1](number)


def run_all(
    trace: Trace, inventory: Inventory, settings: Sequence[Settings], window: tuple[float, float]
) -> list[Outcome]:
    names = [each.policy for each in settings]
    if len(settings) == 1:
        with _progress(names, len(trace.jobs)) as show:
            return [Simulator(trace, inventory, settings[0], window).run(lambda done: show([done]))]
    context = multiprocessing.get_context("fork")
    done: Any = context.RawArray("q", len(settings))

    def simulate(number: int) -> Outcome:
        simulator = Simulator(trace, inventory, settings[number], window)
        outcome = simulator.run(lambda count: done.__setitem__(number, count))
        done[number] = len(trace.jobs)
        return outcome

    _inherited.append(simulate)
    gc.freeze()  # or each worker's collector would touch, and so copy, the shared pages
    try:
        with ProcessPoolExecutor(min(len(settings), os.cpu_count() or 1), context) as pool:
            futures = [pool.submit(_work, number) for number in range(len(settings))]
            try:
                with _progress(names, len(trace.jobs)) as show:
                    while wait(futures, 0.1).not_done:
                        show(done)
            except KeyboardInterrupt:
                for worker in context.active_children():
                    worker.terminate()
                raise
            return [future.result() for future in futures]
    except BrokenExecutor:
        raise FluxschedError("a replay was killed, perhaps for memory: run one policy at a time") from None
    finally:
        _inherited.pop()
        gc.unfreeze()


@contextmanager
def _progress(names: Sequence[str], total: int) -> Iterator[Callable[[Sequence[int]], None]]:
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bars:
        tasks = [bars.add_task(name, total=total) for name in names]

        def show(done: Sequence[int]) -> None:
            for task, count in zip(tasks, done, strict=True):
                bars.update(task, completed=count)

        yield show
