"""The `[kubernetes]` table of the configuration."""

from typing import Annotated

from msgspec import Meta, Struct

Name = Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


def _usual_levels() -> dict[str, str]:
    return {"zone": "topology.kubernetes.io/zone", "region": "topology.kubernetes.io/region"}


class KubernetesSettings(Struct, frozen=True, forbid_unknown_fields=True):
    scheduler_name: Name = "fluxsched"  # also the name of the Lease
    lease_namespace: Name = "kube-system"
    lease_seconds: Annotated[int, Meta(ge=2, le=3600)] = 15
    levels: dict[str, str] | None = None  # each level's node label, the smallest groups first
    property_labels: tuple[str, ...] = ()  # node labels that become the properties `key=value`
    team_label: str = ""  # the pod label that chooses among its namespace's teams
    gang_timeout: Annotated[int, Meta(ge=1, le=2**31)] = 300  # where a PodGroup gives none
    undo_after: Annotated[float, Meta(ge=0.1, le=86400)] = 10.0  # seconds for a part-bound gang to complete
    admit_pod_groups: bool = True  # moves Volcano's PodGroups to Inqueue
    reports_per_second: Annotated[float, Meta(gt=0, le=10_000)] = 50.0

    @property
    def level_labels(self) -> dict[str, str]:
        return _usual_levels() if self.levels is None else self.levels
