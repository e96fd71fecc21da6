"""Slurm's network topology, from topology.conf or topology.yaml, as levels above the nodes.

It imports from `formats`, and the readers of YAML and numbers in `importers`.
"""

import re
from pathlib import Path

from fluxsched.formats.errors import FormatError
from fluxsched.formats.text import name_of, read_text
from fluxsched.importers.slurm.conf import MAX_TEXT, read_conf
from fluxsched.importers.slurm.topology import SlurmTopology

_YAML = re.compile(r"^[ \t]{0,80}(?:- |-$|\[|topology:)", re.MULTILINE)


def load_slurm_topologies(path: Path) -> list[SlurmTopology]:
    """The cluster's default comes first. The form is told by the content."""
    text = read_text(path, MAX_TEXT)
    try:
        if _YAML.search(text):
            from fluxsched.importers.slurm.yaml_form import read_yaml  # PyYAML is slow to import

            return read_yaml(text)
        return [read_conf(text, path)]
    except FormatError as fault:
        raise FormatError(f"{name_of(path)}: {fault}") from None
