"""What the conversation with a real Flux adds: Fluxion's methods, queues that change, and housekeeping."""

import errno

import pytest

from fluxsched.core import JobState, status
from fluxsched.fluxion.conversation import FluxConversation
from fluxsched.fluxion.options import FluxSettings
from fluxsched.fluxion.site import FILE_NAME, Site
from fluxsched.formats.errors import FluxschedError
from tests.protocol.scripted import DENY, GRANT, GUEST, Talk, cores, jobspec, nodes, ranks_of, resource_set

ONE_GPU = cores(1) | {"with": [{"type": "core", "count": 1}, {"type": "gpu", "count": 1}]}


def chassis_with_drives():
    """Two chassis of two one-core nodes, with two drives of 100 GiB each."""
    vertices, edges = [], []

    def add(kind, number, above=None, **facts):
        name = facts.pop("name", f"{kind}{number}")
        path = (above["metadata"]["paths"]["containment"] if above else "") + "/" + name
        facts |= {"type": kind, "id": number, "name": name, "paths": {"containment": path}}
        vertices.append({"id": str(len(vertices)), "metadata": facts})
        edges.extend([{"source": above["id"], "target": vertices[-1]["id"]}] if above else [])
        return vertices[-1]

    top = add("cluster", 0)
    for number in range(2):
        chassis = add("chassis", number, top)
        for each in range(2):
            add("ssd", each, chassis, size=100, unit="GiB")
            rank = 2 * number + each
            add("core", 0, add("node", rank, chassis, name=f"n{rank}", rank=rank), rank=rank)
    return resource_set(cores="0", scheduling={"graph": {"nodes": vertices, "edges": edges}})


def with_drives(gib):
    return cores(1) | {"label": "both", "with": [nodes(1), {"type": "ssd", "count": gib, "exclusive": True}]}


class Flux(Talk):
    def __init__(self, folder, inventory=None):
        super().__init__(inventory=inventory)
        self.folder = folder

    def begin(self, replace):
        self.site = Site(self.folder, lambda: None)
        self.site.configure(self.config)
        return FluxConversation(self, self.site)

    def fluxion(self, method, roles=1, **payload):
        return self.call(f"sched-fluxion-resource.{method}", payload, roles=roles).aux

    def mark(self, path, status):
        assert not self.fluxion("set_status", resource_path=f"/cluster0/{path}", status=status)

    def poll(self):
        self.conversation.check_standing()
        self.settle()


def test_a_node_is_up_only_while_flux_and_every_mark_above_it_say_so(tmp_path):
    flux = Flux(tmp_path, chassis_with_drives()).start()
    flux.mark("chassis0", "down")
    flux.mark("chassis0/n1", "down")
    flux.update(up="0-1", down="3")
    flux.mark("chassis1/n3", "up")
    assert list(flux.core.cluster.up) == [2]
    flux.mark("chassis0", "up")
    assert list(flux.core.cluster.up) == [0, 2]
    assert list(flux.start().core.cluster.up) == [0, 2, 3]


def test_a_property_is_set_on_nodes_and_outlasts_a_restart(tmp_path):
    flux, healthy = Flux(tmp_path).start(), {"constraints": {"not": [{"properties": ["bad"]}]}}
    paths = [f"/cluster0/n{rank}" for rank in range(3)]
    assert not flux.fluxion("set_property", sp_resource_path=paths, sp_keyval="bad=yes")
    assert not flux.fluxion("remove_property", resource_path=paths[1], key="bad")
    assert ranks_of(flux.start().run(nodes(2), **healthy).r) == [1, 3]


@pytest.mark.parametrize(
    ("method", "payload", "errnum"),
    [
        ("set_status", {"resource_path": "/cluster0/n9", "status": "down"}, errno.EINVAL),
        ("set_status", {"resource_path": "/cluster0/n[0-3]", "status": "down"}, errno.EINVAL),
        ("set_status", {"resource_path": "/cluster0/n0/gpu0", "status": "down"}, errno.EINVAL),
        ("set_status", {"resource_path": "/cluster0/n0", "status": "sideways"}, errno.EINVAL),
        ("set_status", {"resource_path": "/cluster0/n0", "status": "down", "roles": GUEST}, errno.EPERM),
        ("set_property", {"sp_resource_path": ["/cluster0/n0", "/x"], "sp_keyval": "a=1"}, errno.ENOENT),
        ("set_property", {"sp_resource_path": "/cluster0/n0", "sp_keyval": "a"}, errno.EINVAL),
        ("remove_property", {"resource_path": [], "key": "a"}, errno.EINVAL),
    ],
)
def test_a_bad_mark_is_refused_and_changes_nothing(tmp_path, method, payload, errnum):
    flux = Flux(tmp_path).start()
    assert flux.fluxion(method, **payload) == errnum
    assert len(flux.core.cluster.up) == 4 and not flux.core.cluster.properties and not any(tmp_path.iterdir())


def test_a_site_reports_its_first_configuration_even_if_it_is_empty(tmp_path):
    changes = []
    site = Site(tmp_path, lambda: changes.append(site.access.private))
    assert site.access.private
    for config in ({}, {"exec": {}}, {"access": {"private-mode": True}}):
        site.configure(config)
    assert changes == [False, True]


def test_a_damaged_file_of_marks_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"version": 2}')
    with pytest.raises(FluxschedError, match=FILE_NAME):
        Flux(tmp_path).start()


def test_a_new_queue_is_learnt_from_its_first_job_and_a_removed_one_is_refused(tmp_path):
    flux = Flux(tmp_path).start()
    flux.config = {"queues": {"new": {}}}
    jobs = [flux.submit(cores(1), queue=name) for name in ("new", "gone", "new", "")]
    flux.settle()
    assert [job.verdict for job in jobs] == [GRANT, DENY, GRANT, DENY]
    assert jobs[1].note.startswith("queue gone") and len(flux.requests("config.get")) == 1
    flux.config, flux.now = {"queues": {"newer": {}}}, flux.now + 1
    assert not flux.call("feasibility.check", {"jobspec": jobspec(cores(1), queue="newer")}).aux
    assert "newer" in flux.site.configuration["queues"]


def test_private_mode_keeps_the_other_job_out_of_a_preemptions_note(tmp_path):
    flux = Flux(tmp_path)
    flux.config = {"access": {"private-mode": True}}
    victim = flux.start().run(nodes(4), priority=1, **{"preemptible-after": 0})
    flux.waiting(nodes(4))
    assert victim.exceptions[0]["note"] == "preempted for another job"


def test_the_match_format_follows_the_settings_from_one_grant_to_the_next(tmp_path):
    flux = Flux(tmp_path, chassis_with_drives()).start()
    assert "scheduling" in flux.run(nodes(1)).r
    flux.site.settings = FluxSettings("rv1_nosched")
    flux.conversation.follow_settings()
    assert "scheduling" not in flux.run(nodes(1)).r


def test_a_job_in_housekeeping_is_ending(tmp_path):
    flux = Flux(tmp_path).start()
    ended, running = flux.run(nodes(2)), flux.run(nodes(2))
    flux.housekeeping = [ended]
    flux.poll()
    states = [status.state_of(flux.core, job.id) for job in (ended, running)]
    assert states == [JobState.ENDING, JobState.RUNNING]


def test_a_drive_that_is_marked_down_is_not_granted_and_a_granted_one_is_recovered(tmp_path):
    flux = Flux(tmp_path, chassis_with_drives()).start()
    flux.mark("chassis0/ssd1", "down")
    first, second = flux.run(with_drives(150)), flux.waiting(with_drives(200))
    assert ranks_of(first.r) == [2] and flux.start() and second.verdict is None
    flux.mark("chassis0/ssd1", "up")
    assert ranks_of(second.r) == [0]
    third = flux.waiting(with_drives(100))
    flux.free(first)
    assert flux.settle() and third.verdict == GRANT


def test_a_gpu_is_marked_by_the_path_that_fluxion_gives_it(tmp_path):
    inventory = resource_set("0")
    inventory["execution"]["R_lite"][0]["children"]["gpu"] = "0-1"
    flux = Flux(tmp_path, inventory).start()
    flux.mark("n0/gpu0", "down")
    assert flux.run(ONE_GPU).r["execution"]["R_lite"][0]["children"]["gpu"] == "1"
    flux.waiting(ONE_GPU)
