import fcntl
import os
import pty
import signal
import termios
import time

import pytest

from fluxsched.client import make_jobspec
from fluxsched.importers.job_environment import cpus_of_cores
from tests.daemon.running import until
from tests.runner.conftest import COUNTER, ONE_CORE, state_of

DETACHED_COUNTER = f"setsid sh -c '{COUNTER}' & {COUNTER}"


def gone(pids):
    return all(state_of(pid) in ("gone", "Z") for pid in pids)


def test_it_binds_and_passes_on_input_output_and_the_exit_code(bench_for):
    bench = bench_for(cluster="")
    code = "import os; print(input(), sorted(os.sched_getaffinity(0)), os.environ['FLUXSCHED_JOB_ID'], flush=True); input(); os._exit(7)"  # noqa: E501
    process = bench.run(bench.python(code), "-c1")
    print("hello", file=process.stdin, flush=True)
    line = process.stdout.readline()
    (cores,) = bench.client.job(1).R.execution.R_lite
    assert line == f"hello {sorted(cpus_of_cores([int(cores.children.core)]))} 1\n"
    assert process.communicate("\n", timeout=20) == ("", "") and process.returncode == 7
    assert bench.client.job(1).state == "done"


def test_it_waits_for_its_turn_and_sees_only_its_gpus(bench_for):
    bench = bench_for(ONE_CORE + "gpus = 1\n")
    ahead = bench.client.submit(make_jobspec())
    impatient = bench.run("touch ran")
    assert "job 2 waits" in impatient.stderr.readline()
    impatient.terminate()
    assert impatient.wait(20) == 143 and bench.client.job(2).state == "cancelled"
    process = bench.run("echo $CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES", "-g1")
    bench.reaches("pending", 3)
    bench.client.release(ahead)
    assert set(process.communicate(timeout=20)[0].strip()) == {"0"}
    assert not (bench.folder / "ran").exists()


def test_what_cannot_run_is_one_line(bench_for):
    bench = bench_for('[[nodes]]\nhosts = "far[0-1]"\ncores = 1\n')
    for expected, script, flags, words in [
        (127, ["no-such-program"], [], "cannot run"),
        (125, "true", ["--detach"], "--host"),
        (125, "true", ["--host=far1", "-n2"], ""),
    ]:
        code, _, errors = bench.finished(script, *flags)
        assert code == expected and words in errors and errors.count("\n") == 1, errors
    assert bench.finished("true", "--host=far1")[0] == 0
    assert [job.hosts for job in bench.client.jobs(finished=9)] == ["far1"]


def test_it_frees_only_when_children_with_their_own_session_have_gone(bench):
    process = bench.run("setsid sh -c 'echo $$ >> pids; until [ -e go ]; do sleep 0.01; done' & exit 3")
    assert "other processes" in process.stderr.readline()
    assert bench.client.job(1).state == "running"
    (bench.folder / "go").touch()
    assert process.wait(20) == 3 and gone(bench.pids()) and bench.client.job(1).state == "done"
    assert bench.finished("setsid sleep 60 & echo $! > pids", "--kill-leftovers")[0] == 0
    assert gone(bench.pids())


def test_signals_are_passed_on(bench):
    process = bench.run(f"trap 'echo heard' USR2; trap 'exit 9' TERM; {COUNTER}")
    bench.pids()
    process.send_signal(signal.SIGUSR2)
    assert process.stdout.readline() == "heard\n"
    bench.pause()
    process.terminate()  # which a stopped command could not act on
    assert process.wait(20) == 9


def test_the_time_limit_ends_even_a_command_that_ignores_it(bench_for):
    bench = bench_for(config="[manager]\ngrace = 0.5\n")
    code, _, errors = bench.finished(f"trap '' TERM; {DETACHED_COUNTER}", "-t0.5s")
    assert code == 124 and "time limit" in errors and gone(bench.pids(0))


def test_a_counter_stops_for_a_higher_priority_and_goes_on_through_restarts(bench):
    process = bench.run(DETACHED_COUNTER, "--preempt=pause")
    pids = bench.pids(2)
    bench.daemon.restart()
    bench.counts_on()
    bench.reaches("running", claimant := bench.claim())
    count = bench.read("count")
    assert bench.client.job(1).state == "paused" and set(map(state_of, pids)) <= {"T", "D"}
    bench.daemon.restart()
    time.sleep(0.2)
    assert bench.read("count") == count
    bench.client.release(claimant)
    bench.reaches("running")
    bench.counts_on()
    bench.client.cancel(1)
    assert process.wait(20) == 143 and gone(pids) and bench.client.job(1).state == "cancelled"


def test_a_pause_catches_processes_that_keep_forking(bench):
    code = """
import os, time
while True:
    open("count", "a").write(".")
    if os.fork():
        os._exit(0)
    os.setsid()
    time.sleep(0.001)
"""
    bench.run(bench.python(code), "--quiet")
    for _ in range(3):
        bench.counts_on()
        bench.pause()
        count = bench.read("count")
        time.sleep(0.1)
        assert bench.read("count") == count
        bench.resume()
    bench.started[0].kill()
    bench.reaches("done")


def test_a_hibernated_job_finishes_from_its_checkpoint(bench):
    script = """
if [ "$FLUXSCHED_RESUMING" ]; then echo "from $(cat saved)"; exit 5; fi
trap 'sleep 0.1; echo 42 > saved; exit 0' USR2
echo $$ >> pids; sleep 60 & wait
"""
    process = bench.run(script, "--preempt=hibernate", "-Ssched.hibernate.signal=USR2")
    bench.pids()
    bench.reaches("running", claimant := bench.claim())
    assert bench.read("saved") == "42\n" and bench.client.job(1).state == "pending" and gone(bench.pids())
    bench.client.release(claimant)
    assert process.communicate(timeout=20)[0] == "from 42\n" and process.returncode == 5
    assert bench.client.job(1).note == ""


def test_the_workers_of_a_program_that_saves_its_state_live_until_it_has(bench):
    code = """
import signal, subprocess, time
worker = subprocess.Popen(["sleep", "60"])
def save(*_):
    time.sleep(0.1)
    print(worker.poll(), file=open("saved", "w"), flush=True)
    raise SystemExit
signal.signal(signal.SIGUSR1, save)
print(worker.pid, file=open("pids", "w"), flush=True)
time.sleep(60)
"""
    bench.run(["sh", "-c", '"$@"; touch next_step', "sh", *bench.python(code)], "--preempt=hibernate")
    pids = bench.pids()
    bench.reaches("running", bench.claim())
    assert bench.read("saved") == "None\n" and gone(pids) and not (bench.folder / "next_step").exists()


@pytest.mark.parametrize("how", ["hibernate", "cancel"])
def test_a_program_saves_its_state_through_its_pipeline(bench, how):
    code = """
import signal, sys, time
def save(*_):
    time.sleep(0.1)
    print(input(), "saved", flush=True)
    raise SystemExit
signal.signal(signal.SIGUSR1, save), signal.signal(signal.SIGTERM, save)
open("pids", "w").write("1\\n")
time.sleep(60)
"""
    script = 'yes data | "$@" | while read -r line; do echo "$line" >> out; done'
    bench.run(["sh", "-c", script, "sh", *bench.python(code)], f"--preempt={how}")
    bench.pids()
    bench.reaches("running", bench.claim())
    assert bench.read("out") == "data saved\n"


def test_it_hibernates_at_its_time_limit_as_often_as_it_has_asked_to(bench):
    script = "echo $FLUXSCHED_ATTEMPT$FLUXSCHED_RESUMING; trap 'exit 0' USR1; sleep 60 & wait"
    assert bench.finished(script, "-t1s", "--hibernate-at-limit=1")[:2] == (124, "1\n21\n")


def test_a_script_without_an_interpreter_line_runs_as_from_a_shell(bench):
    for name, text in (("plain", 'echo "$1"; exit 4\n'), ("orphan", "#!/no/such/shell\n")):
        (bench.folder / name).write_text(text)
        (bench.folder / name).chmod(0o755)
    assert bench.finished(["./plain", "a b"])[:2] == (4, "a b\n")
    code, _, errors = bench.finished(["./orphan"])
    assert code == 127 and "#! line" in errors


def test_an_exit_while_the_daemon_is_away_is_reported_when_it_is_back(bench):
    process = bench.run("echo $$ >> pids; read line")
    pids = bench.pids()
    bench.daemon.kill()
    print(file=process.stdin, flush=True)
    until(lambda: gone(pids))
    bench.daemon.start()
    assert process.wait(20) == 0 and bench.client.job(1).state == "done"


def test_killing_run_kills_even_a_paused_command_before_the_job_is_freed(bench):
    process = bench.run(DETACHED_COUNTER)
    pids = bench.pids(2)
    bench.pause()
    process.kill()
    bench.reaches("done")
    assert gone(pids)


def test_killing_the_keeper_kills_the_command(bench):
    process = bench.run(f"echo $PPID > keeper; {DETACHED_COUNTER}")
    pids = bench.pids(2)
    os.kill(int(bench.read("keeper")), signal.SIGKILL)
    assert process.wait(20) == 137 and gone(pids)
    bench.reaches("cancelled")


def test_detached_it_outlives_its_caller_and_writes_a_log(bench):
    script = "until [ -e go ]; do sleep 0.01; done; echo out; echo err >&2; exit 3"
    try:
        assert bench.finished(script, "--detach")[:2] == (0, "1\n")
        bench.reaches("running")
    finally:
        (bench.folder / "go").touch()
    bench.reaches("done")
    job = bench.client.job(1)
    assert (job.command[-1], job.exit_code, job.log) == (script, 3, str(bench.folder / "fluxsched-1.log"))
    assert bench.read("fluxsched-1.log") == "out\nerr\nfluxsched: job 1 failed with exit code 3\n"


def test_on_a_terminal_the_command_reads_it_and_gets_ctrl_c_once(bench):
    code = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
open("pids", "w").write(input() + "\\n")
signal.sigwait([signal.SIGINT])
print(signal.sigtimedwait([signal.SIGINT], 0.3), os.tcgetpgrp(0) == os.getpgrp())
"""
    master, slave = pty.openpty()
    process = bench.run(
        bench.python(code), stdin=slave, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    )
    os.write(master, b"77\n")
    assert bench.pids() == [77]
    os.write(master, b"\x03")
    assert process.communicate(timeout=20)[0] == "None True\n" and process.returncode == 0
    os.close(master)
    os.close(slave)


def test_job_control_and_pausing_do_not_undo_each_other(bench):
    process = bench.run(bench.python("import os, time; print(os.getpid(), flush=True); time.sleep(60)"))
    pid = int(process.stdout.readline())
    os.killpg(process.pid, signal.SIGSTOP)  # as Ctrl-Z does
    bench.pause()
    bench.resume()
    assert state_of(pid) == "T"
    bench.pause()
    os.killpg(process.pid, signal.SIGCONT)  # as `fg` does
    until(lambda: state_of(pid) == "T")
    bench.resume()
    until(lambda: state_of(pid) == "S")
