"""A seeded workload for a small GPU cluster: busy days, quiet nights, and time limits far too long."""

import math
from random import Random

from fluxsched.replay.machines import uniform
from fluxsched.replay.requests import request_for
from fluxsched.replay.trace import DEFAULT_PRIORITY, Trace

_NODES, _CORES, _GPUS = 32, 32, 4
_LOAD = 0.75
_DAY = 86400
_USERS = 40
_URGENT = 0.02  # the share of jobs with a higher priority
_LIMITS = (600, 1800, 3600, 4 * 3600, 12 * 3600, _DAY)
_SIZES = {1: 40, 2: 18, 4: 20, 8: 10, 16: 7, 32: 4, 64: 1}  # GPUs, and how often


def generate(count: int, seed: int) -> Trace:
    random = Random(seed)
    usual = [random.gauss(7.0, 1.0) for _ in range(_USERS)]  # the logarithm of each user's run time
    users = random.choices(range(_USERS), k=count)
    sizes = random.choices(list(_SIZES), list(_SIZES.values()), k=count)
    runs = [min(math.ceil(random.lognormvariate(usual[user], 1.3)), _DAY) for user in users]
    gap = sum(size * run for size, run in zip(sizes, runs, strict=True)) / count / (_NODES * _GPUS * _LOAD)
    trace = Trace("synthetic workload", inventory=uniform(_NODES, _CORES, _GPUS))
    now = 0.0
    for name, (user, gpus, run) in enumerate(zip(users, sizes, runs, strict=True), 1):
        guess = run * random.uniform(1, 4)
        limit = next((limit for limit in _LIMITS if limit >= guess), _DAY)
        whole = gpus // _GPUS
        request = request_for(whole, 0, 0) if whole else request_for(1, gpus * _CORES // _GPUS, gpus)
        priority = DEFAULT_PRIORITY + (random.random() < _URGENT)
        trace.add(name, now // 1, float(run), float(limit), request, f"user{user}", priority)
        now += random.expovariate((1 - 0.5 * math.cos(2 * math.pi * now / _DAY)) / gap)
    return trace
