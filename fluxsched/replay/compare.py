"""Runs one trace under several policies, each in a process of its own, with a progress bar."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

from fluxsched.core import Inventory, Settings
from fluxsched.formats.errors import FluxschedError
from fluxsched.replay.outcome import Outcome, Window
from fluxsched.replay.simulator import Simulator
from fluxsched.replay.trace import Trace

_inherited: list[Callable[[int], Outcome]] = []  # forked workers find the trace here, without a copy


def _work(number: int) -> Outcome:
    return _inherited[-1](number)


class Variant(NamedTuple):
    settings: Settings
    delay: float = 0.0  # seconds from each grant to the start


def run_all(
    trace: Trace, inventory: Inventory, variants: Mapping[str, Variant], window: Window
) -> dict[str, Outcome]:
    names = list(variants)

    def simulator(number: int) -> Simulator:
        settings, delay = variants[names[number]]
        return Simulator(trace, inventory, settings, window, delay)

    if len(names) == 1:
        with _progress(names, len(trace.jobs)) as show:
            return {names[0]: simulator(0).run(lambda done: show([done]))}
    context = multiprocessing.get_context("fork")
    done: Any = context.RawArray("q", len(names))

    def simulate(number: int) -> Outcome:
        outcome = simulator(number).run(lambda count: done.__setitem__(number, count))
        done[number] = len(trace.jobs)
        return outcome

    _inherited.append(simulate)
    gc.freeze()  # or each worker's collector would touch, and so copy, the shared pages
    try:
        with ProcessPoolExecutor(min(len(names), os.cpu_count() or 1), context) as pool:
            futures = [pool.submit(_work, number) for number in range(len(names))]
            try:
                with _progress(names, len(trace.jobs)) as show:
                    while wait(futures, 0.1).not_done:
                        show(done)
            except KeyboardInterrupt:
                for worker in context.active_children():
                    worker.terminate()
                raise
            return {name: future.result() for name, future in zip(names, futures, strict=True)}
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
