"""A stand-in for a training script: it counts steps, and saves its place when it is told to hibernate."""

import os
import signal
import sys
import time
from pathlib import Path

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10
checkpoint = Path(f"checkpoint-{os.environ['FLUXSCHED_JOB_ID']}")
told_to_stop = []
signal.signal(signal.SIGUSR1, lambda *_: told_to_stop.append(True))

step = int(checkpoint.read_text()) if "FLUXSCHED_RESUMING" in os.environ and checkpoint.exists() else 0
seed, share = os.environ.get("FLUXSCHED_ARRAY_INDEX", "0"), os.environ.get("FLUXSCHED_GPU_SHARE", "all")
print(f"seed {seed} trains on {share} of a GPU, from step {step}", flush=True)
while step < steps and not told_to_stop:
    time.sleep(0.1)
    step += 1
if step < steps:
    checkpoint.write_text(str(step))
    print(f"saved at step {step}")
else:
    print(f"finished {steps} steps")
