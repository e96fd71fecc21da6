"""The examples of docs/batch.md and docs/clients.md that take more than one command."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def test_they_run_as_written(lab, monkeypatch):
    (lab.folder / "python").write_text('#!/bin/sh\necho "$* $RANK" >> ran\n')  # a quick stand-in
    (lab.folder / "python").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("FLUXSCHED_STATE_DIR", str(lab.daemon.state))
    subprocess.run(["bash", "-e", "-c", "".join(blocks("batch.md", "bash"))], check=True, timeout=120)
    exec("from fluxsched.client import *\n" + "".join(blocks("clients.md", "py")))
    ran = [line.strip() for line in lab.read("ran").splitlines()]
    assert {"train.py --seed 0", "train.py --seed 8", "prepare.py", "train.py 0", "train.py 1"} <= set(ran)
    assert ran.count("report.py") == 2 and not lab.read("alert")
