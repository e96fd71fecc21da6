"""Replay's speed and memory, and its figures beside the published ones, through the real command.

Without the logs in ../shared/data only the synthetic workload is measured.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared/data"

# Mean wait, mean bounded slowdown and longest wait in the pyss simulator. The slowdowns of EASY and
# SJBF are those of Gaussier, Glesser, Reis and Trystram (SC15).
REFERENCE = {
    ("KTH-SP2", "easy"): (6837, 92.58, 262_194),
    ("KTH-SP2", "sjbf"): (5904, 69.41, 284_815),
    ("KTH-SP2", "conservative"): (7311, 89.00, 249_058),
    ("CTC-SP2", "easy"): (14_273, 49.57, 303_954),
    ("CTC-SP2", "sjbf"): (11_769, 30.04, 364_002),
    ("CTC-SP2", "conservative"): (16_753, 53.11, 347_906),
    ("CEA-curie", "easy"): (6369, 202.1, 254_229),
}
LEARNED = {"KTH-SP2": 45.8, "CTC-SP2": 20.0, "CEA-curie": 27.0}  # the best slowdowns of their learned policy
_OTHER_LOGS = ("swf/LLNL*", "swf/NASA*", "swf/HPC2N*", "swf/lublin*", "gpu/philly*")


def _replay(label: str, *arguments: object) -> dict[str, float]:
    """The rate is over the whole process's CPU time, with start-up and reading."""
    command = [sys.executable, "-m", "fluxsched", "replay", "--json", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        figures = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime
    measured = {name: figures[name] for name in ("mean_wait", "mean_bounded_slowdown", "max_wait")}
    measured |= {"cpu_s": seconds, "jobs_per_s": figures["jobs"] / seconds, "peak_mb": usage.ru_maxrss / 1024}
    return {f"{label}.{name}": round(value, 2) for name, value in measured.items()}


def _published(log: str, policy: str) -> dict[str, float]:
    """`swift` is set against the published EASY."""
    label, against = f"{log}.{policy}", "easy" if policy == "swift" else policy
    measured = _replay(label, DATA / f"swf/{log}.swf.gz", "--policy", policy)
    names = ("mean_wait", "mean_bounded_slowdown", "max_wait")
    for name, published in zip(names, REFERENCE[log, against], strict=True):
        measured[f"{label}.{name}_over_published_{against}"] = round(
            measured[f"{label}.{name}"] / published, 3
        )
    if policy == "swift":
        slowdown = measured[f"{label}.mean_bounded_slowdown"]
        measured[f"{label}.mean_bounded_slowdown_over_published_learned"] = round(slowdown / LEARNED[log], 3)
    return measured


def measure(quick: bool = False) -> dict[str, float]:
    results = {}
    for jobs in (2000, 20_000) if quick else (20_000, 200_000):
        results |= _replay(f"synthetic_{jobs}", "--synthetic", jobs)
    if not DATA.is_dir():
        return results
    if quick:
        return results | _published("KTH-SP2", "easy")
    for log, policy in [*REFERENCE, *((log, "swift") for log, policy in REFERENCE if policy == "easy")]:
        results |= _published(log, policy)
    for path in (path for pattern in _OTHER_LOGS for path in DATA.glob(pattern)):
        for policy in ("easy", "swift"):
            results |= _replay(f"{path.name.partition('.')[0]}.{policy}", path, "--policy", policy)
    return results


if __name__ == "__main__":
    print(json.dumps(measure("--quick" in sys.argv), indent=2))
