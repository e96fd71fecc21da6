"""The methods about execution targets."""

from collections.abc import Callable

from pyroaring import BitMap

from fluxsched.api.schema import messages as api
from fluxsched.api.schema.rpc import Caller
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.manager.job import union
from fluxsched.manager.methods.base import Methods


class TargetMethods(Methods):
    def resources(self, caller: Caller, _: object) -> api.Resources:
        targets = self._manager.targets
        entries = union(job.record.R for job in self._manager.index.running.values() if job.record.R)
        busy = BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))
        return api.Resources(
            format_idset(targets.up),
            format_idset(targets.down),
            format_idset(busy),
            format_idset(targets.shrunk),
            targets.reasons,
            targets.resources.subset(targets.resources.ranks).to_r(),
            ResourceSet(entries, busy, targets.resources.hosts).to_r(),
        )

    def _change(self, caller: Caller, wish: api.Targets, change: Callable[[BitMap], None]) -> api.Resources:
        change(self._manager.targets.select(wish.targets))
        self._changing().targets_changed()
        self._audience.resources_changed(resources := self.resources(caller, None))
        return resources

    def drain(self, caller: Caller, wish: api.Targets) -> api.Resources:
        return self._change(caller, wish, lambda ranks: self._manager.targets.drain(ranks, wish.reason))

    def undrain(self, caller: Caller, wish: api.Targets) -> api.Resources:
        return self._change(caller, wish, self._manager.targets.undrain)

    def shrink(self, caller: Caller, wish: api.Targets) -> api.Resources:
        self._service.forget_feasible()
        return self._change(caller, wish, self._manager.targets.shrink)
