"""python -m bench [--quick] [NAME...]: runs each benchmark in a process of its own, into bench/results/."""

import json
import subprocess
import sys

from bench.broker import ROOT
from bench.plots import plot_race, plot_rates

NAMES = (
    "matching", "locality", "pack", "replay", "estimates", "teams", "graph",
    "deep_queue", "memory", "starting", "manager", "batch", "kubernetes", "race",
)  # fmt: skip
RESULTS = ROOT / "bench/results"


def main() -> None:
    flags = [word for word in sys.argv[1:] if word == "--quick"]
    names = [word for word in sys.argv[1:] if word not in flags] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"there is no benchmark {min(unknown)}; there are {', '.join(NAMES)}")
    RESULTS.mkdir(exist_ok=True)
    for name in names:
        done = subprocess.run(
            [sys.executable, "-m", f"bench.{name}", *flags], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        figures = json.loads(done.stdout)
        (RESULTS / f"{name}.json").write_bytes(done.stdout)
        print(name if figures else f"{name}: skipped, since a program or a trace that it needs is missing")
        for key, value in figures.items():
            print(f"  {key:<64}{value:>14,.{0 if abs(value) >= 1000 else 2}f}", flush=True)
        if figures and (plot := {"race": plot_race, "matching": plot_rates}.get(name)):
            plot(figures, RESULTS / f"{name}.png")


main()
