"""Where a pod's volumes can be mounted."""

from collections.abc import Callable

from msgspec import Struct

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.pod_spec import Expression, NodeTerm
from fluxsched.kubernetes.objects import ClaimObject, ClaimSpec, VolumeObject
from fluxsched.kubernetes.pods import Pod
from fluxsched.kubernetes.watch import Table

# Older volumes say where they are with these labels, and have no affinity.
_ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}

Affinities = tuple[tuple[NodeTerm, ...], ...]


class _Claim(Struct, gc=False):
    spec: ClaimSpec
    deleted: bool


def _read_claim(claim: ClaimObject) -> _Claim:
    return _Claim(claim.spec, claim.metadata.deletion_timestamp is not None)


def _read_volume(volume: VolumeObject) -> Affinities:
    required, labels = volume.spec.node_affinity.required, volume.metadata.labels
    zones = [
        (
            NodeTerm((Expression(key, "In", tuple(labels[own].split("__"))),)),
            NodeTerm((Expression(key, "DoesNotExist"),)),
        )
        for own, key in _ZONE_LABELS.items()
        if own in labels
    ]
    return (required.node_selector_terms, *zones) if required else tuple(zones)


class Volumes:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.claims = Table(_read_claim, lambda _: changed())
        self.volumes = Table(_read_volume, lambda _: changed())

    def of(self, pod: Pod) -> tuple[Affinities, list[str]]:
        """Its volumes' node affinities, and the claims that it needs for itself alone.

        Raises FormatError, with the reason, where the pod must wait.
        """
        affinities: Affinities = ()
        sole = []
        for key in pod.claims():
            claim = self.claims.get(key)
            about = f"the PersistentVolumeClaim {key}, in its spec.volumes,"
            if claim is None or claim.deleted:
                raise FormatError(f"{about} {'is being deleted' if claim else 'does not exist'}")
            if not claim.spec.volume_name:
                raise FormatError(
                    f"{about} is not bound yet. fluxsched binds no volumes, so a StorageClass "
                    "needs volumeBindingMode: Immediate, not WaitForFirstConsumer"
                )
            if claim.spec.volume_name not in self.volumes:
                raise FormatError(f"{about} names the volume {claim.spec.volume_name}, which does not exist")
            affinities += self.volumes[claim.spec.volume_name]
            if "ReadWriteOncePod" in claim.spec.access_modes:
                sole.append(key)
        return affinities, sole
