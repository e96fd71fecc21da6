"""A journal as a trace of a machine that changes."""

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Settings, events
from fluxsched.formats.request import Ask
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Device
from fluxsched.journal.recorded import RecordedCore
from fluxsched.replay.machines import uniform
from fluxsched.replay.requests import request_for


def test_a_node_that_joined_and_a_drained_gpu_count_from_their_times(tmp_path, replay):
    (state := tmp_path / "state").mkdir()
    core, gpu = RecordedCore(Settings(), uniform(1, 4, 1), state, 0.0), Ask(request_for(0, 1, 1), 500.0)
    second = replace(uniform(1, 4, 1), entries=[Entry(BitMap([1]), 0b1111, 1)], nodelist="b", up=BitMap([1]))
    story = [events.Recall({}), events.Drain((Device("gpu", "0", 0),)), events.Submit(1, gpu, submitted=20)]
    story += [events.AddNodes(second), events.Free(1), events.Configure(Settings("sjbf"))]
    for step, event in enumerate(story):
        core.apply(event, 10.0 * step)
        core.decide(10.0 * step)
    core.close()
    figures, rows = replay(state)
    assert (rows["1"]["start"], rows["1"]["end"], figures["policy"]) == (30, 40, "sjbf")
    assert figures["machine"] == {"nodes": 2, "cores": 8, "gpus": 2}
