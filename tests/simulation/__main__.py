"""The soak test: seeded runs of the whole system, one after another, until enough events have passed.

An event is one message between scheduler and manager, one request from a client or job record to it,
one timer, one slice of a query, one commit or one fault.
"""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from itertools import count, islice
from multiprocessing import Pool

from tests.simulation.world import simulate

_SEEDS_AT_ONCE = 20  # for each process


def attempt(seed):
    try:
        return seed, simulate(seed), ""
    except Exception:
        return seed, Counter(), traceback.format_exc()


def outcomes(pool, seeds, batch):
    while True:
        yield from pool.imap(attempt, list(islice(seeds, batch)))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--events", type=int, default=1, help="at least this many (default: one run)")
    parser.add_argument("--seed", type=int, default=0, help="that of the first run")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    wish = parser.parse_args()
    seen, began = Counter(), time.monotonic()
    with Pool(wish.processes) as pool:
        for seed, counts, failure in outcomes(pool, count(wish.seed), _SEEDS_AT_ONCE * wish.processes):
            if failure:
                sys.exit(f"{failure}FAILED with seed {seed}: python -m tests.simulation --seed {seed}")
            seen += counts
            if seen["events"] >= wish.events:
                break
    jobs = seen["done"] + seen["cancelled"] + seen["denied"]
    preemptions = seen["Evict"] + seen["Stop"] + seen["Hibernate"]
    print(
        f"ok: {seen['events']:,} events in {seen['runs']:,} runs and {time.monotonic() - began:.0f} s; "
        f"{jobs:,} jobs, {seen['Grant']:,} grants, {preemptions:,} preemptions, "
        f"{seen['scheduler crash'] + seen['manager crash']:,} crashes, {seen['lost link']:,} lost links, "
        f"{seen['failed KVS commit']:,} failed KVS commits; nothing given twice, leaked or left unanswered"
    )


if __name__ == "__main__":
    main()
