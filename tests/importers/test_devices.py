"""This host's GPUs and a job's variables, with stand-ins for the vendors' tools and drivers."""

import shutil

import pytest
from structlog.testing import capture_logs

from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.extras import HeldDevices, HeldExtras, HeldShare
from fluxsched.formats.idset import format_mask
from fluxsched.formats.resource_set import Children, Execution, R, RLite
from fluxsched.formats.topology import Stock
from fluxsched.importers import job_environment as binding
from fluxsched.importers.devices import tools
from fluxsched.importers.devices.amd import Amd
from fluxsched.importers.discovery import discover
from tests.importers import samples
from tests.importers.test_discovery import layout_of

CAT, SLEEP = shutil.which("cat"), shutil.which("sleep")
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
LISTED = """GPU 0: NVIDIA H100 PCIe (UUID: GPU-aa00)
GPU 1: NVIDIA H100 PCIe (UUID: GPU-aa11)
  MIG 3g.40gb     Device  0: (UUID: MIG-cc00)
  MIG 1g.10gb     Device  1: (UUID: MIG-cc11)
GPU 2: NVIDIA H100 PCIe (UUID: GPU-bb22)
"""
PLUGIN = """
from fluxsched.plugins import Device, DeviceLink

class Acme:
    def devices(self):
        return [Device(index=0, model="Rocket 1"), Device(index=1, model="Rocket 1")]
    def links(self):
        return [DeviceLink(0, 1, "rope", 100)]
    def environment(self, devices):
        return {"ACME_DEVICES": " ".join(f"{device.type}{device.index}" for device in devices)}

class Boards(Acme):
    def devices(self):
        return [Device(index=0), Device(index=0, type="fpga", model="F9"), Device(index=1, type="fpga")]
    def limits(self, gpus, thousandths):
        return {"ACME_LIMIT": str(thousandths[0])}
"""


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Amd.__init__, "__defaults__", (tmp_path / "kfd",))
    for name in "CUDA", "ROCR", "HIP":
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    binding._vendors.cache_clear()
    yield
    binding._vendors.cache_clear()


@pytest.fixture
def nvidia_smi(tmp_path):
    """Installs a script as nvidia-smi. By default it has three cards, of which the second may be split."""

    def install(script=None, mig="Disabled"):
        query = "index, name, uuid, memory.total [MiB], mig.mode.current\n" + "".join(
            f"{at}, NVIDIA H100 PCIe, GPU-{uuid}, 80000 MiB, {mig if at == 1 else 'Disabled'}\n"
            for at, uuid in enumerate(["aa00", "aa11", "bb22"])
        )
        samples.write_tree(tmp_path, {"query": query, "topo": samples.MATRIX, "-L": LISTED})
        usual = f'case $1 in --query*) {CAT} {tmp_path}/query;; *) {CAT} {tmp_path}/"$1";; esac'
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script or ''}\n{usual}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def amd(tmp_path):
    files = samples.kfd()
    for number in range(2, 6):
        files[f"{number}/properties"] += f"unique_id {0xABC0 + number}\n"
        files[f"{number}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {2**36}\n"
    return samples.write_tree(tmp_path / "kfd/nodes", files)


def offered():
    """The GPU ids, and the warnings."""
    with capture_logs() as logged:
        [entry] = discover().entries
    assert entry.cores
    return format_mask(entry.gpus), " ".join(line["event"] for line in logged)


def variables(gpus, environ=None, job=0, **extras):
    """What a job with these GPU ids gets, and the warnings."""
    execution = Execution([RLite("0", Children("0", gpus))], ["n0"], fluxsched=HeldExtras(1, **extras))
    warnings = []
    return binding.job_environment(R(1, execution), environ or {}, warnings.append, job), " ".join(warnings)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (MISMATCH, "version mismatch"),
        ("echo 'NVIDIA-SMI has failed because it could not communicate with the driver'; exit 9", "driver"),
        ("echo rubbish; exit", "cannot read the output of `nvidia-smi"),
    ],
)
def test_a_failing_nvidia_smi_costs_only_its_gpus(nvidia_smi, amd, script, words):
    nvidia_smi(script)
    gpus, warnings = offered()
    assert gpus == "0-3" and "no nvidia devices are offered" in warnings and words in warnings
    environment, warnings = variables("")
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["ROCR_VISIBLE_DEVICES"], warnings) == (
        "",
        "",
        "",
    )
    with pytest.raises(FluxschedError, match="cannot tell which GPUs"):
        variables("3")


def test_a_hanging_nvidia_smi_is_given_up(nvidia_smi, monkeypatch):
    monkeypatch.setattr(tools, "TIMEOUT", 0.05)
    nvidia_smi(f"{SLEEP} 600")
    gpus, warnings = offered()
    assert gpus == "" and "no answer" in warnings


def test_an_old_driver_or_a_missing_matrix_costs_no_gpu(nvidia_smi):
    nvidia_smi(
        "case $1 in *mig*) echo 'Field \"mig\" is not a valid field to query.'; exit 2;; topo) exit 1;; esac"
    )
    gpus, warnings = offered()
    assert gpus == "0-2" and "not the links" in warnings


@pytest.mark.parametrize(
    ("mask", "mig", "gpus"),
    [
        ("2,0", "Disabled", "0,2"),
        ("", "Disabled", ""),
        ("NoDevFiles", "Disabled", ""),
        ("0,-1,2", "Disabled", "0"),
        ("GPU-bb22, GPU-aa1", "Disabled", "1-2"),
        ("2,GPU-aa", "Disabled", "2"),
        ("MIG-cc11,0", "Enabled", "0,4"),
        ("1", "Enabled", "3-4"),
    ],
)
def test_an_inherited_cuda_mask_is_kept_to(nvidia_smi, monkeypatch, mask, mig, gpus):
    nvidia_smi(mig=mig)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    found, warnings = offered()
    assert found == gpus and "CUDA_VISIBLE_DEVICES" in warnings


@pytest.mark.parametrize(
    ("masks", "gpus"),
    [
        ({"ROCR": "3,1"}, "1,3"),
        ({"ROCR": "GPU-000000000000ABC4,0"}, "0,2"),
        ({"ROCR": "3,1", "HIP": "0"}, "3"),
        ({"ROCR": "2,3", "CUDA": "2,3"}, "2-3"),
        ({"CUDA": "2"}, "2"),
        ({"CUDA": "2", "HIP": "0,1"}, "0-1"),
    ],
)
def test_inherited_amd_masks_are_kept_to(amd, monkeypatch, masks, gpus):
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert offered()[0] == gpus


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_a_job_that_leaves_its_inherited_mask_says_so(variable):
    assert variables("3", {variable: "2,3"})[1] == ""
    environment, warnings = variables("0", {variable: "2,3"})
    assert environment[variable] == "0" and f"{variable} is '2,3'" in warnings


def test_mig_instances_are_gpus_with_their_profile(nvidia_smi):
    nvidia_smi(mig="Enabled")
    resources = discover()
    layout = layout_of(resources)
    assert (resources.entries[0].gpus, layout.cards) == (0b11101, (0b11000,))
    assert layout.gpu_memory == (80000, 0, 80000, 40960, 10240)
    assert dict(layout.gpu_properties) == {"mig": 0b11000, "3g.40gb": 0b01000, "1g.10gb": 0b10000}
    assert {"mig", "3g.40gb", "1g.10gb", "h100"} <= resources.properties.keys()
    assert variables("4") == ({"CUDA_VISIBLE_DEVICES": "MIG-cc11", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "")
    assert "MIG instance among several" in variables("2-3")[1]


def test_a_processors_graphics_are_not_offered_beside_another_vendors_card(nvidia_smi, tmp_path):
    samples.write_tree(tmp_path / "kfd/nodes", {"1/properties": "simd_count 4\ngfx_target_version 100306\n"})
    assert offered() == ("0", "")
    nvidia_smi()
    assert offered() == ("0-2", "GPU 3 (gfx1036) is left out: it is an integrated or display GPU")


def test_each_vendor_is_given_its_own_numbers(nvidia_smi, amd):
    nvidia_smi()
    assert offered() == ("0-6", "")
    assert dict(layout_of(discover()).gpu_properties)["mi210"] == 0b1111000
    assert variables("2,4,6")[0] == {
        "CUDA_VISIBLE_DEVICES": "2",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "ROCR_VISIBLE_DEVICES": "1,3",
        "HIP_VISIBLE_DEVICES": "0,1",
    }
    assert variables("3")[0]["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(FluxschedError, match="no GPU 7"):
        variables("7")


def test_gpus_that_only_a_resource_file_declares_go_to_every_vendor():
    environment, _ = variables("1,3", shares=[HeldShare("gpu", "0", gpu, 500, 1000) for gpu in (1, 3)])
    assert environment["CUDA_VISIBLE_DEVICES"] == environment["ROCR_VISIBLE_DEVICES"] == "1,3"
    assert environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=500M,1=500M"


def test_a_share_gets_its_vendors_limits(nvidia_smi, amd):
    nvidia_smi()
    whole, quarter = variables("2")[0], variables("2", shares=[HeldShare("gpu", "0", 2, 250)])[0]
    assert dict(quarter.items() - whole.items()) == {
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=20000M",
        "FLUXSCHED_GPU_SHARE": "0.25",
    }
    quarters = [variables("5", job=job, shares=[HeldShare("gpu", "0", 5, 250)])[0] for job in range(4, 8)]
    assert [each["HSA_CU_MASK"] for each in quarters] == ["0:0-25", "0:26-51", "0:52-77", "0:78-103"]
    assert quarters[0]["GPU_MAX_HEAP_SIZE"] == "25"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    def install(target):
        files = {
            "acme_gpus.py": PLUGIN,
            "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
            "acme-1.dist-info/entry_points.txt": f"[fluxsched.devices]\nacme = acme_gpus:{target}\n",
        }
        monkeypatch.syspath_prepend(samples.write_tree(tmp_path, files))

    return install


def test_another_package_adds_a_vendor(plugin):
    plugin("Acme")
    assert {"acme", "rocket-1"} <= discover().properties.keys()
    assert variables("1") == ({"ACME_DEVICES": "gpu1"}, "")


def test_a_plugin_supplies_devices_that_are_no_gpus(plugin):
    plugin("Boards")
    resources = discover()
    assert (resources.entries[0].gpus, "f9" in resources.properties) == (0b1, True)
    assert layout_of(resources).stocks == (Stock("fpga", 1, "0"), Stock("fpga", 1, "1"))
    board = [HeldDevices("fpga", ["1"], "0")]
    assert variables("", devices=board)[0]["ACME_DEVICES"] == "fpga1"
    environment, _ = variables("0", devices=board, shares=[HeldShare("gpu", "0", 0, 300)])
    assert (environment["ACME_DEVICES"], environment["ACME_LIMIT"]) == ("gpu0 fpga1", "300")


def test_a_broken_plugin_is_named_and_stops_nothing(plugin):
    plugin("Missing")
    assert "plugin 'acme' failed" in offered()[1]
    assert "plugin 'acme' failed" in variables("")[1]
