"""The manual's examples run as they are written, and its links lead somewhere."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from fluxsched.client import make_jobspec
from tests.daemon.running import until
from tests.importers.samples import SLURM, hwloc, volcano_job

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": ROOT / "README.md"}
PAGES |= {str(page.relative_to(ROOT / "docs")): page for page in sorted((ROOT / "docs").rglob("*.md"))}
BLOCK = re.compile(r"^```(\w+)\n((?s:.*?))^```|(?<=\n\n)((?: {4}.*\n)+)", re.M)

# tests/live has the commands that need Flux, tests/kubernetes those that need it, and tests/cli the demo.
NOT_HERE = re.compile(
    r"^(make|flux|sacct|kill|python -m bench|pip|micromamba|pytest|systemctl|sudo) "
    r"|^(docker|kubectl|spark-submit) "
    r"|--flux|--kubernetes|fluxsched (flux-setup|flux-check|shadow|replay week.jsonl)"
)
LOOPBACK = {"tcp://*:7411": "tcp://127.0.0.1:*"}
SACCT = """JobID|User|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES
1|ann|COMPLETED|2024-01-01T00:00:00|2024-01-01T00:00:00|2024-01-01T01:00:00|01:00:00|02:00:00|cpu=8,node=1
"""


def blocks(page, language):
    found = BLOCK.findall(PAGES[page].read_text())
    return [text or textwrap.dedent(indented) for kind, text, indented in found if (kind or "sh") == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.partition(" #")[0].strip(" &") for line in lines if not NOT_HERE.search(line)]


class Reader:
    """Someone with the files that the examples name, whose host is one of the example cluster's nodes."""

    def __init__(self, home):
        self.home, self.state = home, home / ".local/state/fluxsched"
        self.environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("FLUX", "XDG"))
        }
        self.environment |= {
            "HOME": str(home),
            "USER": str(os.getuid()),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(home),
            "STATE_DIR": str(self.state),
        }
        cluster = (ROOT / "docs/examples/cluster.toml").read_text()
        files = {
            "cluster.toml": cluster.replace("nv[0-3]", f"nv[0-2],{os.uname().nodename}"),
            "job.yaml": yaml.safe_dump(make_jobspec(cores=2)),
            "train.yaml": yaml.safe_dump(volcano_job()),
            "config.toml": "",
            "train.py": "",
            "sweep.py": "",
            "gpu0.xml": hwloc(),
            "topology.conf": SLURM,
            "year.txt": SACCT,
        }
        for name, text in files.items():
            (home / name).write_text(text)

    def run(self, line):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=self.home,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, f"{line}: {done.stderr}"
        return done.stdout

    @contextmanager
    def serving(self, line, state=None):
        for written, safe in LOOPBACK.items():
            line = line.replace(written, safe)
        state = state or tempfile.mkdtemp(dir=self.home)
        environment = self.environment | {"FLUXSCHED_STATE_DIR": str(state)}
        with tempfile.NamedTemporaryFile(dir=self.home) as file:
            log = Path(file.name)
            daemon = subprocess.Popen(
                ["bash", "-c", f"exec {line}"], cwd=self.home, env=environment, stderr=file
            )
            try:
                until(lambda: '"serving"' in log.read_text() or daemon.poll() is not None)
                assert daemon.poll() is None, f"{line}: {log.read_text()}"
                yield
            finally:
                daemon.send_signal(signal.SIGTERM)
                daemon.wait(20)

    def cluster(self, *options):
        return self.serving(" ".join(["fluxsched serve --resources cluster.toml", *options]), self.state)

    def install_plugin(self, page):
        """As a package would, from the page's entry point and its code."""
        (toml,) = (text for text in blocks(page, "toml") if "entry-points" in text)
        ((group, entries),) = tomllib.loads(toml)["project"]["entry-points"].items()
        ((name, target),) = entries.items()
        (self.home / f"{target.partition(':')[0]}.py").write_text(*blocks(page, "python"))
        (info := self.home / "example-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: example\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        return name


@pytest.fixture
def reader():
    with tempfile.TemporaryDirectory() as home:  # short enough for sockets
        yield Reader(Path(home))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands(page, reader):
    with ExitStack() as daemons:
        daemons.enter_context(reader.cluster())
        for line in commands(page):
            if "socat" in line and not shutil.which("socat"):
                pytest.skip("needs socat")
            if "STATE_DIR" in line:
                reader.run("fluxsched run true")  # a job for the journal
            if re.match(r"fluxsched (serve|manager)\b", line):
                daemons.enter_context(reader.serving(line))
            else:
                reader.run(line.replace("STATE_DIR", "$STATE_DIR"))
        if "--detach" in "".join(commands(page)):
            until(lambda: "sweep" not in reader.run("fluxsched jobs --json"))


def test_why_prints_what_the_page_shows(reader):
    (shown,) = blocks("policies.md", "text")
    with reader.cluster():
        printed = [reader.run(line) for line in commands("policies.md")[:3]][-1]
    clock = re.compile(r"in .*\(.*\)")
    assert clock.sub("", printed) == clock.sub("", shown)


def test_the_python_client(reader):
    (reader.home / "example.py").write_text(*blocks("clients.md", "python"))
    with reader.cluster():
        assert "amd0" in reader.run("python example.py")


def test_the_configuration(reader):
    (reader.home / "config.toml").write_text(blocks("configuration.md", "toml")[0])
    with reader.cluster("--config config.toml"):
        job = reader.run("fluxsched submit -g1").strip()
        assert json.loads(reader.run(f"fluxsched jobs --json {job}"))["jobs"][0]["duration"] == 4 * 3600


def test_the_cluster_file_and_the_topology_over_it(reader):
    cluster, topology, _ = blocks("hardware.md", "toml")
    (reader.home / "cluster.toml").write_text(cluster)
    (reader.home / "config.toml").write_text(topology)
    (reader.home / "topology.conf").write_text(
        "SwitchName=leaf Nodes=gpu[0-15]\nSwitchName=top Switches=leaf\n"
    )
    with reader.cluster():
        assert "GPUs 0-3 | 4-7" in reader.run("fluxsched resources --tree gpu0")
    with reader.cluster("--config config.toml"):
        assert "spine top" in reader.run("fluxsched resources --tree")


def test_the_device_plugin(reader):
    vendor = reader.install_plugin("hardware.md")
    assert vendor in json.loads(reader.run("fluxsched discover"))["execution"]["properties"]


def test_the_queue_order(reader):
    order = reader.install_plugin("policies.md")
    (reader.home / "jobs.csv").write_text("id,submit,run,nodes\n1,0,10,8\n2,1,10,5\n3,2,10,7\n")
    reader.run(f"fluxsched replay jobs.csv --resources cluster.toml --order {order} --schedule out.csv")
    starts = {row.split(",")[0]: row.split(",")[2] for row in (reader.home / "out.csv").read_text().split()}
    assert (float(starts["3"]), float(starts["2"])) == (10, 20)


def test_the_json_lines_trace(reader):
    (reader.home / "trace.jsonl").write_text(*blocks("replay.md", "json"))
    figures = json.loads(reader.run("fluxsched replay trace.jsonl --resources cluster.toml --json"))
    assert (figures["jobs"], figures["skipped"]) == (3, 0)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[page].read_text()):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    if page != "README.md":  # a page in a folder may be reached through the page of that name
        folder = page.partition("/")[0]
        above = PAGES[f"{folder}.md"].read_text() if folder != page else ""
        assert f"(docs/{page})" in PAGES["README.md"].read_text() or f"({page}" in above, (
            "nothing links to it"
        )
