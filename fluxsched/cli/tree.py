"""Draws the resource graph, and who holds what."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.formats.errors import counted
from fluxsched.formats.idset import format_mask, parse_mask
from fluxsched.formats.memory import format_memory

Label = Callable[[int], str]


class _Branch(NamedTuple):
    text: str
    children: "list[_Branch]"


def draw_graph(graph: wire.Graph, label: Label) -> Iterator[str]:
    for branch in _groups(graph, graph.nodes, graph.levels[::-1], label):
        yield branch.text
        yield from _draw(branch.children, "")
    if graph.omitted:
        yield f"and {counted(graph.omitted, 'more node')}: name some, or raise --limit"


def _draw(branches: list[_Branch], indent: str) -> Iterator[str]:
    for number, branch in enumerate(branches, 1):
        fork, stem = ("└─ ", "   ") if number == len(branches) else ("├─ ", "│  ")
        yield indent + fork + branch.text
        yield from _draw(branch.children, indent + stem)


def _groups(graph: wire.Graph, nodes: list[wire.Node], levels: list[str], label: Label) -> list[_Branch]:
    if not levels:
        return [_node(node, graph.kinds[node.kind], label) for node in nodes]
    members: dict[str | None, list[wire.Node]] = {}
    for node in nodes:
        members.setdefault(node.groups.get(levels[0]), []).append(node)
    branches = []
    for name, some in members.items():
        inside = _groups(graph, some, levels[1:], label)
        branches += inside if name is None else [_Branch(f"{levels[0]} {name}", inside)]
    return branches


def _contents(cores: int, gpus: int, memory: int) -> str:
    parts = (
        cores and f"cores {format_mask(cores)}",
        gpus and f"GPUs {format_mask(gpus)}",
        memory and format_memory(memory),
    )
    return "  ".join(part for part in parts if part)


def _node(node: wire.Node, kind: wire.NodeKind, label: Label) -> _Branch:
    state = ("busy" if node.holders else "idle") if node.up else "down"
    branch = _domain(f"{node.host} (target {node.target}, {state})", kind.node, node.holders, label)
    branch.children.extend(_Branch(text, []) for text in _links(kind.links))
    branch.children.extend(_Branch(f"one card: GPUs {gpus}", []) for gpus in kind.cards)
    branch.children.extend(
        _Branch(f"GPU {gpu} is drained" + (reason and f": {reason}"), [])
        for gpu, reason in sorted(node.drained_gpus.items())
    )
    return branch._replace(
        text="  ".join([branch.text, *_counts(kind.counts), ",".join(node.properties)]).rstrip()
    )


def _counts(counts: dict[str, int]) -> list[str]:
    return [f"{name}={amount}" for name, amount in counts.items()]


def _domain(name: str, domain: wire.Domain, holders: list[wire.Holder], label: Label) -> _Branch:
    """A holder stands under the smallest domain that has all of its share."""
    children: list[_Branch] = []
    for number, child in enumerate(domain.children):
        cores, gpus = parse_mask(child.cores), parse_mask(child.gpus)
        inside = [
            each for each in holders if not (parse_mask(each.cores) & ~cores or parse_mask(each.gpus) & ~gpus)
        ]
        holders = [each for each in holders if each not in inside]
        children.append(_domain(f"{child.type} {number}", child, inside, label))
    held = [_Branch(_holder(each, label), []) for each in holders]
    contents = _contents(parse_mask(domain.cores), parse_mask(domain.gpus), domain.memory)
    return _Branch(f"{name}  {contents}", held + children)


def _holder(holder: wire.Holder, label: Label) -> str:
    who = "kept for a job to come" if holder.id is None else f"job {label(holder.id)}"
    cores, gpus = (
        parse_mask(ids) & ~sum(1 << each for each in shares)
        for ids, shares in ((holder.cores, holder.core_shares), (holder.gpus, holder.gpu_shares))
    )
    contents = [
        _contents(cores, gpus, holder.memory),
        *(f"{share:g} of core {core}" for core, share in holder.core_shares.items()),
        *(f"{share:g} of GPU {gpu}" for gpu, share in holder.gpu_shares.items()),
        *_counts(holder.counts),
    ]
    return f"{who}{' (paused)' * holder.paused}: {'  '.join(filter(None, contents))}"


def _links(links: list[wire.GpuLink]) -> Iterator[str]:
    """The sets of GPUs that each fabric joins. PCIe joins them all, so it says nothing."""
    islands: dict[str, list[int]] = {}
    for link in links:
        if link.type != "pcie":
            pair, known = 1 << link.first | 1 << link.second, islands.get(link.type, [])
            joined = pair | sum(each for each in known if each & pair)
            islands[link.type] = [each for each in known if not each & pair] + [joined]
    for fabric, masks in islands.items():
        yield f"{fabric}: GPUs {' | '.join(map(format_mask, sorted(masks)))}"
