from tests.daemon.running import until
from tests.live.instance import SIMPLE, Instance, needs_flux

QUARTER, LICENSED = "-n1 -g1 -t1h -S sched.gpu_share=0.25", "-n1 -t1h -S sched.counts.solver=1"


@needs_flux
def test_quarters_of_a_gpu_and_a_licence_through_a_kill(tmp_path):
    (config := tmp_path / "config.toml").write_text("version = 1\n[counts]\nsolver = 1\n")
    machine = "fake-resources = { nnodes = 1, cores-per-node = 8, gpus-per-node = 1 }"
    with Instance(*SIMPLE, config=machine) as flux:
        flux.serve("--replace", "--config", config)
        quarters = [flux.run(QUARTER) for _ in range(4)]
        holder, rival, fifth = flux.run(LICENSED), flux.submit(LICENSED), flux.submit(QUARTER)
        assert {flux.holds(job)["R_lite"][0]["children"]["gpu"] for job in quarters} == {"0"}

        flux.kill_daemon()
        flux.serve("--config", config)
        until(lambda: "waits for 1 solver: 1 of 1 in use" in flux.reason(rival))
        until(lambda: "waits for 0.25 of a GPU" in flux.reason(fifth))
        flux(f"cancel {holder}")
        flux.started(rival)
        assert flux.field(fifth, "state") == "SCHED"
        flux(f"cancel {quarters[0]}")
        flux.started(fifth)
