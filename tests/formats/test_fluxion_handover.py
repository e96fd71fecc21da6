"""A real Fluxion and this scheduler each read the other's grants, drives included."""

import json

import pytest

from tests.formats.samples import graph, raw_r
from tests.formats.test_nested_flux import has_fluxion
from tests.live.instance import Instance, needs_flux

FLUXION = ["sched-fluxion-resource", "sched-fluxion-feasibility", "sched-fluxion-qmanager"]
TASK = {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 1}]}
NODE = {"type": "node", "count": 1, "exclusive": True, "with": [TASK]}
DRIVES = {"type": "ssd", "count": 200, "exclusive": True}
JOBSPEC = {
    "version": 1,
    "resources": [{"type": "slot", "count": 1, "label": "both", "with": [NODE, DRIVES]}],
    "tasks": [{"command": ["true"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {"system": {"duration": 3600, "exec": {"test": {"run_duration": "1h"}}}},
}


@needs_flux
@pytest.mark.parametrize("match_format", ["rv1", "rv1_shorthand"])
def test_drives_stay_with_their_job_through_a_switch_and_back(tmp_path, match_format):
    if not has_fluxion():
        pytest.skip("needs Fluxion")
    (tmp_path / "R").write_text(json.dumps(raw_r("0-3", "0-3", "0-1", graph(drives=2))))
    (tmp_path / "job").write_text(json.dumps(JOBSPEC))
    config = f"""
        resource = {{ path = "{tmp_path}/R", noverify = true }}
        ingest.validator.disable = true
        sched-fluxion-resource.match-format = "{match_format}"
        sched-fluxion-qmanager.queue-policy = "easy"
    """
    with Instance("-s4", "--test-hosts=n[0-3]", config=config) as flux:
        submit = f"job submit {tmp_path}/job"
        theirs = flux.started(flux(submit))
        flux.serve("--replace")
        ours = flux.started(flux(submit))
        assert {int(flux.ranks(job)) // 2 for job in (theirs, ours)} == {0, 1}
        third = flux(submit)
        assert "ssd" in flux.reason(third)
        flux.kill_daemon()
        for module in FLUXION:
            flux(f"module load {module}")
        flux("queue start --all")
        flux.run("-n1 -t1m")
        assert [flux.field(job, "state") for job in (theirs, ours, third)] == ["RUN", "RUN", "SCHED"]
        rack = int(flux.ranks(ours)) // 2
        flux(f"cancel {ours}")
        assert int(flux.ranks(flux.started(third))) // 2 == rack
