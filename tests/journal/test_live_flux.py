import json
import shlex
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("flux"), reason="needs flux on PATH")

FLUXSCHED = [sys.executable, "-m", "fluxsched"]
SCRIPT = """
flux module remove sched-simple
{fluxsched} serve --flux "$FLUX_URI" --state-dir {state} & daemon=$!
trap 'kill $daemon; wait $daemon' EXIT
flux submit --cc=1-6 --wait -n1 --env=TOKEN=private-value echo private-argument
"""


def test_a_journal_from_beside_flux_verifies_and_holds_no_command_or_environment(tmp_path):
    script = SCRIPT.format(fluxsched=shlex.join(FLUXSCHED), state=shlex.quote(str(tmp_path)))
    simple = [f"--conf=modules.alternatives.{service}=sched-simple" for service in ("sched", "feasibility")]
    subprocess.run(
        ["flux", "start", *simple, "sh", "-c", script], timeout=60, capture_output=True, check=True
    )
    verdict, figures = (
        json.loads(subprocess.check_output([*FLUXSCHED, "replay", tmp_path, "--json", *more]))
        for more in (["--verify"], [])
    )
    assert verdict["verified"] and verdict["segments"][0]["decisions"] >= 6
    assert figures["jobs"] == 6
    assert not any(b"private" in path.read_bytes() for path in (tmp_path / "journal").iterdir())
