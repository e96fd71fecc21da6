"""The scheduler's sentences in Kubernetes' words."""

import re

from fluxsched.formats.errors import counted
from fluxsched.kubernetes.constraints import HostPort
from fluxsched.kubernetes.locks import LOCK
from fluxsched.kubernetes.picture import Picture

_JOB = re.compile(r"\bjob (\d+)")
_POD_COUNT = re.compile(r"\b(\d+) pods\b")
_BYTES = re.compile(r"\b(\d+) (ephemeral-storage|hugepages-)")
_LOCK = re.compile(rf"\b\d+ ({LOCK}\d+)")


def reworded(text: str, picture: Picture) -> str:
    def pod(match: re.Match[str]) -> str:
        found = picture.by_id.get(int(match[1]))
        return f"pod {found.key}" if found else match[0]

    def lock(match: re.Match[str]) -> str:
        term = next((term for term, name in picture.locks.name_of.items() if name == match[1]), None)
        if isinstance(term, HostPort):
            return f"hostPort {term.port}/{term.protocol}"
        return "no pod that its podAntiAffinity selects"

    text = _POD_COUNT.sub(lambda match: counted(int(match[1]), "pod slot"), text)
    return _JOB.sub(pod, _LOCK.sub(lock, _BYTES.sub(r"\1 MiB of \2", text)))
