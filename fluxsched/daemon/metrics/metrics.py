"""The daemon's figures as Prometheus metrics, served by prometheus_client on threads of its own."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import accumulate
from socketserver import TCPServer
from typing import TYPE_CHECKING

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fluxsched.api.server import scheduler_machine
from fluxsched.core import Core, Placement, status, team_status
from fluxsched.daemon.metrics import team_metrics
from fluxsched.daemon.metrics.counters import Counters, Histogram

if TYPE_CHECKING:
    from fluxsched.manager.service import ManagerService

_PREFIX = "fluxsched_"
_RESOURCES = ("nodes", "cores", "gpus")
MAX_SCRAPERS = 64

_PATIENCE = 10.0
_REST = 9  # times the work of a scrape, so that scrapers get at most a tenth of the loop

log = structlog.get_logger()


def serve(metrics: "Metrics", host: str, port: int) -> TCPServer:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(metrics)
    ProcessCollector(registry=registry)
    server, _ = start_http_server(port, host, registry)
    # The library sets no limit on scrapers, and prints a traceback for each that hangs up.
    vars(server).update(verify_request=_admit, handle_error=lambda *_: None)
    return server


def _admit(scraper: socket.socket, address: object) -> bool:
    scraper.settimeout(_PATIENCE)
    return threading.active_count() <= MAX_SCRAPERS


class Metrics(Collector):
    def __init__(
        self, counters: Counters, manager: "ManagerService | None", loop: asyncio.AbstractEventLoop
    ) -> None:
        self._counters, self._manager, self._loop = counters, manager, loop
        self._one_at_a_time = asyncio.Lock()

    def collect(self) -> list[Metric]:
        """The samples are taken on the daemon's loop, so that a scrape never sees half of a change."""
        return asyncio.run_coroutine_threadsafe(self._sample(), self._loop).result(_PATIENCE)

    async def _sample(self) -> list[Metric]:
        samples: list[Metric] = []
        async with self._one_at_a_time:
            began = time.perf_counter()
            try:
                samples.extend(self._families())
            except Exception:
                log.exception("cannot work out all of the metrics")
            await asyncio.sleep(_REST * (time.perf_counter() - began))
        return samples

    def _families(self) -> Iterator[Metric]:
        counters = self._counters
        yield _histogram("loop_lag_seconds", "How late the event loop runs a timer.", counters.loop_lag)
        if self._manager:
            yield from _of_manager(self._manager)
        if counters.scheduler:
            core = counters.scheduler.core
            yield _gauge("ready", "Whether the scheduler is connected to its job manager.", core is not None)
            yield from _of_decisions(counters)
            for section in (_of_core, _of_queues, team_metrics.metrics):
                yield from section(core) if core else ()


def _of_decisions(counters: Counters) -> Iterator[Metric]:
    yield _histogram("wait_seconds", "From a job's submission to its grant.", counters.waits)
    yield _histogram(
        "decision_seconds", "One turn of taking requests, deciding and replying.", counters.turns
    )
    yield _counter("grants", "Jobs that were granted resources.", sum(counters.waits.counts))
    yield _counter("denials", "Jobs that the scheduler denied.", counters.denials)
    yield _counter("cancels", "Jobs that were withdrawn from the queue.", counters.cancels)
    preemptions = CounterMetricFamily(_PREFIX + "preemptions", "Orders to give way.", labels=["kind"])
    yield _fill(preemptions, counters.preemptions)


def _of_core(core: Core) -> Iterator[Metric]:
    cluster, now = core.cluster, scheduler_machine.status(core)
    yield _gauge("queue_depth", "Jobs that wait in the scheduler's queue.", now.waiting)
    yield _gauge("running_jobs", "Jobs that hold resources, paused ones included.", now.running)
    yield _gauge("capped_jobs", "Jobs that wait for their user's cap.", team_status.capped_jobs(core))
    yield _gauge("paused_jobs", "Jobs that are paused, pausing or resuming.", now.paused)
    total, up, held = (
        {name: getattr(each, name) for name in _RESOURCES} for each in (now.total, now.usable, now.held)
    )
    assert now.held_in_shares
    held |= {"cores": now.held_in_shares.cores, "gpus": now.held_in_shares.gpus}
    for name, count in now.counts.items():
        total[name], up[name], held[name] = count.total, count.usable, count.held
    yield _gauge("drained_gpus", "GPUs that were taken out of service one by one.", now.drained_gpus)
    yield _by_resource("resources", "What the machine has.", total)
    yield _by_resource("resources_up", "What is up.", up)
    yield _by_resource("resources_held", "What jobs hold, or is kept for them.", held)
    used = {name: min(1.0, held[name] / total[name]) if total[name] else 0.0 for name in total}
    yield _by_resource("utilization_ratio", "The share of the machine that is held.", used)
    view = status.free_now(core)
    _, idle_cores, idle_gpus = cluster.totals(Placement(view.idle & cluster.up, {}))
    down = [view.partial[rank] for rank in view.open - cluster.up]
    cores = view.partial_cores - sum(share.cores.bit_count() for share in down)
    gpus = view.partial_gpus - sum(share.gpus.bit_count() for share in down)
    scattered = {"cores": cores / (cores + idle_cores or 1), "gpus": gpus / (gpus + idle_gpus or 1)}
    yield _by_resource(
        "fragmentation_ratio", "The share of what is free that is on partly used nodes.", scattered
    )


def _of_queues(core: Core) -> Iterator[Metric]:
    jobs = GaugeMetricFamily(_PREFIX + "queue_jobs", "Jobs of each named queue.", labels=["queue", "state"])
    for each in scheduler_machine.queues(core).queues:
        jobs.add_metric([each.name, "waiting"], each.waiting)
        jobs.add_metric([each.name, "running"], each.running)
    yield jobs


def _of_manager(service: "ManagerService") -> Iterator[Metric]:
    manager = service.manager
    yield _gauge("active_jobs", "Jobs of the embedded manager that have not ended.", len(manager.index.jobs))
    yield _counter("refused_submits", "Submits that were refused as impossible.", service.refused_submits)
    yield _counter("failed_commits", "Commits that the store refused.", service.failed_commits)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, meaning, value)


def _by_resource(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    return _fill(GaugeMetricFamily(_PREFIX + name, meaning, labels=["resource"]), values)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    buckets = zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True)
    return HistogramMetricFamily(_PREFIX + name, meaning, list(buckets), histogram.sum)
