import gzip
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from fluxsched.cli.main import main
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import format_mask
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.discovery import discover
from fluxsched.importers.models import label_property
from tests.formats.samples import domains
from tests.importers import samples

HARDWARE = Path(__file__).parents[3] / "shared/data/hardware"
needs_data = pytest.mark.skipif(not HARDWARE.is_dir(), reason="needs ../shared/data/hardware")


def layout_of(resources):
    return read_scheduling(resources).topology.layouts[0][1]


def links(layout, kind):
    return {(link.first, link.second) for link in layout.links if link.type == kind}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="source"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("version", ["", "2.0", "3.0"])
def test_hwloc(saved, version):
    resources = discover(saved(gzip.compress(samples.hwloc(version).encode("utf-16"))))
    layout = layout_of(resources)
    assert domains(layout, "socket") == domains(layout, "numa") == [(0b0011, 0b011), (0b1100, 0b100)]
    assert (layout.memory, links(layout, "nvlink")) == (4096, {(0, 1)})
    assert (resources.hosts.name(0), set(resources.properties)) == (
        "box",
        {"nvidia", "a100", "a100-sxm4-40gb"},
    )


def test_hwloc_leaves_out_cores_that_are_not_allowed(saved):
    xml = samples.hwloc().replace('cpuset="0xff"', 'cpuset="0xff" allowed_cpuset="0xee"')
    assert domains(layout_of(discover(saved(xml))), "numa") == [(0b001, 0b011), (0b110, 0b100)]


@pytest.mark.parametrize("form", ["above", "topology", "nodes", "gztar", "tar"])
def test_kfd_as_a_folder_or_an_archive(tmp_path, form):
    nodes = samples.write_tree(tmp_path / "copy/topology/nodes", samples.kfd())
    folders = {"above": tmp_path, "topology": nodes.parent, "nodes": nodes}
    resources = discover(folders.get(form) or Path(shutil.make_archive(tmp_path / "kfd", form, nodes.parent)))
    layout = layout_of(resources)
    assert domains(layout, "numa") == [(0x0F, 0b0011), (0xF0, 0b1100)]
    assert (links(layout, "xgmi"), layout.cards, layout.memory) == ({(0, 1), (2, 3)}, (0b1100,), 2048)
    assert set(resources.properties) == {"amd", "mi210"}


def test_rocm_smi_names_no_cores_so_there_is_one_for_each_gpu(saved):
    resources = discover(saved("WARNING: a GPU is in low-power state\n" + samples.ROCM_SMI))
    assert (resources.entries[0].cores, resources.entries[0].gpus) == (0b111, 0b111)
    assert domains(layout_of(resources), "numa") == [(0, 0b011), (0, 0b100)]
    assert (links(layout_of(resources), "xgmi"), set(resources.properties)) == ({(0, 1)}, {"amd", "mi250x"})


@pytest.mark.parametrize(
    "text",
    [
        samples.QUERY,
        samples.QUERY.partition("\n")[2],
        samples.QUERY + samples.MATRIX,
        samples.MATRIX + samples.QUERY,
        "name, memory.total [MiB]\n" + "NVIDIA H100 PCIe, 81559 MiB\n" * 3,
        "".join(f"GPU {n}: NVIDIA H100 PCIe (UUID: GPU-{n})\n" for n in range(3)),
        "".join(f"GPU\u00a0{n}: NVIDIA H100 PCIe\u200b (UUID: GPU-{n})\n" for n in range(3)),
        "Attached GPUs : 3\n" + "GPU 00000000:01:00.0\n    Product Name      : NVIDIA H100 PCIe\n" * 3,
        f"<nvidia_smi_log>{'<gpu><product_name>NVIDIA H100 PCIe</product_name></gpu>' * 3}</nvidia_smi_log>",
    ],
    ids=["csv", "noheader", "then matrix", "after matrix", "no index", "-L", "pasted", "-q", "-q -x"],
)
def test_nvidia_smi_queries(saved, text):
    resources = discover(saved(text))
    assert (resources.entries[0].gpus, set(resources.properties)) == (0b111, {"nvidia", "h100", "h100-pcie"})


def test_nvidia_smi_matrix(saved):
    layout = layout_of(discover(saved(samples.MATRIX)))
    assert domains(layout, "numa") == [(0b0011, 0b011), (0b1100, 0b100)]
    assert [(link.type, link.weight) for link in layout.links] == [("nvlink", 400), ("pcie", 1), ("pcie", 1)]


def run_discover(*arguments):
    done = CliRunner().invoke(main, ["discover", *map(str, arguments)])
    assert done.exit_code == 0, done.stderr
    return parse_resource_set(json.loads(done.stdout)), done.stderr


@pytest.mark.parametrize(
    ("affinities", "flags", "cores", "places", "warned"),
    [
        ("0-7,16-23 8-15,24-31", "", 16, "0-7 8-15", False),
        ("48-63,176-191 16-31,144-159", "", 128, "48-63 16-31", False),
        ("0-1,4-5,8-9,12-13 2-3,6-7,10-11,14-15", "", 4, "0-1 2-3", False),
        ("0,2,4,6 1,3,5,7", "", 8, "0-3 4-7", True),
        ("1,3,5,7 0,2,4,6", "--cores 4", 4, "2-3 0-1", False),
        ("0-7 8-15", "", 16, "0-7 8-15", True),
        ("4-7 12-15", "--cores 8", 8, "2-3 6-7", False),
    ],
)
def test_a_matrix_names_cpus_and_not_cores(saved, affinities, flags, cores, places, warned):
    first, second = affinities.split()
    matrix = f"GPU0 GPU1 CPU Affinity\nGPU0 X SYS {first}\nGPU1 SYS X {second}\n"
    resources, said = run_discover(saved(matrix), *flags.split())
    assert (resources.entries[0].cores, "threads" in said) == (2**cores - 1, warned)
    near = {gpus: format_mask(cores) for cores, gpus in domains(layout_of(resources), "numa")}
    assert [near[1], near[2]] == places.split()


def test_core_ids_outrank_counted_cpus_in_either_order(saved):
    matrix, xml = (
        saved(samples.MATRIX.replace("0-1,4-5", "0-3").replace("2-3,6-7", "4-7")),
        saved(samples.hwloc(), "x"),
    )
    for sources in (matrix, xml), (xml, matrix):
        resources, said = run_discover(*sources)
        assert (resources.entries[0].cores, said) == (0b1111, "")


@pytest.mark.parametrize(
    "text",
    [
        "index, name, memory.total [MiB], mig.mode.current\n0, A, 900 MiB, Enabled\n1, A, 800 MiB, [N/A]\n",
        "".join(
            f"Product Name : A\nMIG Mode\n Current : {mode}\nFB Memory Usage\n Total : 800 MiB\n"
            "BAR1 Memory Usage\n Total : 64 MiB\nECC Mode\n Current : Enabled\n"
            for mode in ("Enabled", "Disabled")
        ),
        "<nvidia_smi_log><gpu><mig_mode><current_mig>Enabled</current_mig></mig_mode></gpu>"
        "<gpu><fb_memory_usage><total>800 MiB</total></fb_memory_usage></gpu></nvidia_smi_log>",
    ],
    ids=["csv", "-q", "-q -x"],
)
def test_a_card_in_mig_mode_is_offered_only_by_its_instances(saved, text):
    resources, said = run_discover(saved(text))
    assert (resources.entries[0].gpus, layout_of(resources).gpu_memory) == (0b10, (0, 800))
    assert "GPU 0 is left out: it is in MIG mode" in said
    listed = saved(
        "GPU 0: A (UUID: GPU-0)\n  MIG 1g.5gb  Device  0: (UUID: MIG-a)\nGPU 1: A (UUID: GPU-1)", "L"
    )
    resources, said = run_discover(saved(text), listed, "--cores", 2)
    assert (resources.entries[0].gpus, layout_of(resources).gpu_memory, said) == (0b110, (0, 800, 5120), "")


@pytest.mark.parametrize("wrap", [list, lambda rows: {"gpu_data": rows}])
def test_amd_smi(saved, wrap):
    static = [
        {
            "gpu": gpu,
            "asic": {"market_name": "AMD Radeon Graphics", "device_id": "0x740c", "num_compute_units": 104},
            "bus": {"bdf": f"0000:{gpu + 1}5:00.0"},
            "vram": {"size": size},
            "numa": numa,
        }
        for gpu, size, numa in [(0, {"value": 65520, "unit": "MB"}, {"node": 1}), (1, "65520 MB", "N/A")]
    ]
    static.append(
        {"gpu": 2, "asic": {"market_name": "AMD Radeon Graphics", "target_graphics_version": "gfx1036"}}
    )
    paths = [{"gpu": 0, "link_type": "SELF"}, {"gpu": 1, "link_type": "XGMI", "bandwidth": "50000-100000"}]
    resources, said = run_discover(
        saved(f"WARNING: not in the render group\n{json.dumps(wrap(static), indent=4)}\n"),
        saved(json.dumps([{"gpu": 0, "links": paths}]), "topology"),
    )
    layout = layout_of(resources)
    assert (resources.entries[0].gpus, set(resources.properties)) == (0b11, {"amd", "mi250"})
    assert (layout.gpu_memory, domains(layout, "numa")) == ((65520, 65520), [(0, 0b01)])
    assert [(link.type, link.weight) for link in layout.links] == [("xgmi", 200)]
    assert "GPU 2 (AMD Radeon Graphics) is left out" in said


@pytest.mark.parametrize(
    ("names", "gpus"),
    [
        (["NVIDIA A100-SXM4-80GB", "NVIDIA DGX Display", "NVIDIA A100-SXM4-80GB"], 0b101),
        (["NVIDIA T400 4GB", "Tesla T4", "NVIDIA RTX A4000", "Quadro P400"], 0b0110),
        (["NVIDIA GeForce GT 1030"], 0b1),
    ],
)
def test_a_display_gpu_is_offered_only_where_there_is_no_other(saved, names, gpus):
    assert discover(saved("\n".join(["name", *names]))).entries[0].gpus == gpus


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("amd.com/gpu.product-name", "AMD_Instinct_MI300X_OAM", "mi300x"),
        ("beta.amd.com/gpu.product-name", "AMD_Instinct_MI325_OAM", "mi325x"),
        ("amd.com/gpu.device-id", "75a3", "mi355x"),
        ("amd.com/gpu.device-id", "740c", "mi250"),
        ("feature.node.kubernetes.io/amd-gpu", "true", "amd"),
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3", "h100-80gb-hbm3"),
        ("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "1g.5gb"),
        ("amd.com/gpu.family", "AI", ""),
    ],
)
def test_a_node_label_means_a_property(key, value, name):
    assert label_property(key, value) == name


def test_the_command_joins_sources_and_repeats_the_node(saved):
    arguments = ["discover", str(saved(samples.MATRIX)), "-", "--cores", "4", "--hosts", "gpu[1-3]"]
    resources = parse_resource_set(
        json.loads(CliRunner().invoke(main, arguments, input=samples.QUERY).stdout)
    )
    assert (resources.hosts.hostlist(resources.ranks), list(resources.properties["h100"])) == (
        "gpu[1-3]",
        [0, 1, 2],
    )
    assert domains(layout_of(resources), "numa") == [(0b0011, 0b011), (0b1100, 0b100)]


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f'<!DOCTYPE topology [<!ENTITY e0 "ha">{LAUGHS}]><topology>&e12;</topology>', "declares entities"),
        ("<object>" * 100_000, "over 64 deep"),
        (samples.hwloc()[:-30], "not well formed"),
        (samples.hwloc("4.0"), "version '4.0'"),
        ("<html/>", "not hwloc's"),
        ('{"gpus": 1}', "no card0"),
        ("", "is empty"),
        ('{"card0":\u00a0{}}', "no-break space"),
        (samples.hwloc().replace("<topology", "<topology\u200b"), "zero width space"),
        (b"\x7fELF\0\1" * 50, "is not hwloc XML"),
        (samples.MATRIX.replace("NV12", "??"), "where a link should be"),
        (samples.MATRIX.rpartition("GPU2")[0], "one row for each GPU"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_what_cannot_be_read_is_named(saved, content, words):
    with pytest.raises(FormatError, match=f"cannot read .*source: .*{words}"):
        discover(saved(content))


@needs_data
@pytest.mark.parametrize(
    ("name", "cores", "gpus", "cards", "properties"),
    [
        ("hwloc-corona.xml.gz", 48, 8, 0, "amd mi50"),
        ("hwloc-ipa20.xml.gz", 112, 4, 0, "nvidia h100"),
        ("hwloc-sierra.xml.gz", 44, 4, 0, "nvidia v100"),
        ("hwloc-tuo.SPX.xml.gz", 96, 4, 0, "amd mi300a"),
        ("hwloc-tuo.TPX.xml.gz", 96, 12, 4, "amd mi300a"),
        ("hwloc-tuo.CPX.xml.gz", 96, 24, 4, "amd mi300a"),
        ("hwloc-chimera.xml.gz", 32, 2, 0, "amd nvidia"),
        ("hwloc-nvidiaDGX2.xml.gz", 4, 16, 0, "nvidia v100"),
        ("hwloc-power8gpudistances.xml.gz", 8, 4, 0, "nvidia p100"),
        ("kfd-topo-mi210-xgmi-pcie.tar.gz", 128, 8, 0, "amd mi210"),
        ("kfd-topo-mi300-cpx.tar.gz", 192, 63, 8, "amd mi300x"),
        ("rocm-smi-mi100_rocm571.json", 6, 6, 0, "amd mi100"),
        ("rocm-smi-mi100_rocm602.json", 4, 4, 0, "amd mi100"),
        ("nvidia-smi-topo-4gpu-pcie.txt", 64, 4, 0, "nvidia"),
    ],
)
def test_real_machines(name, cores, gpus, cards, properties):
    resources = parse_resource_set(discover(HARDWARE / name).to_r())
    [entry] = resources.entries
    assert (entry.cores, entry.gpus, len(layout_of(resources).cards)) == (2**cores - 1, 2**gpus - 1, cards)
    assert set(properties.split()) <= set(resources.properties)


@needs_data
def test_real_fabrics():
    hives = links(layout_of(discover(HARDWARE / "kfd-topo-mi210-xgmi-pcie.tar.gz")), "xgmi")
    assert hives == {(a, b) for a in range(8) for b in range(a + 1, 8) if a // 4 == b // 4}
    assert len(links(layout_of(discover(HARDWARE / "hwloc-nvidiaDGX2.xml.gz")), "nvlink")) == 16 * 15 // 2
