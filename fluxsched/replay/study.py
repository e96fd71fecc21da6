"""The columns of a replay: one for each policy and, for a shadow's record, what really happened."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from fluxsched.core import Inventory, PolicyName, Settings
from fluxsched.replay.compare import Variant, run_all
from fluxsched.replay.figures import measure, teams_of
from fluxsched.replay.findings import findings_of
from fluxsched.replay.imitation import SITE, imitation_of
from fluxsched.replay.outcome import REAL, Window, real_outcome
from fluxsched.replay.trace import Trace


class Study:
    def __init__(
        self,
        trace: Trace,
        inventory: Inventory,
        base: Settings,
        policies: Sequence[PolicyName],
        window: Window,
        own_machine: bool,
        imitate: bool,
    ) -> None:
        """Runs the replays. Without `policies` it takes `base`, and for a record every policy too."""
        recorded = trace.recorded
        comparable = recorded if trace.load == 1 else None
        variants = {}
        if not policies:
            if comparable and imitate:
                variants[SITE] = imitation_of(trace, comparable, base)
            is_mixed = any(queue.policy not in (None, base.policy) for queue in base.queues)
            variants["configured" if is_mixed else base.policy] = Variant(base)
        queues = tuple(replace(queue, policy=None) for queue in base.queues)
        for name in policies or (get_args(PolicyName) if recorded else ()):
            variants[name] = Variant(replace(base, policy=name, queues=queues))
        self.first = next(iter(variants))
        self.teams = teams = teams_of(trace, base)
        self.outcomes = outcomes = run_all(trace, inventory, variants, window)
        self.results = [measure(trace, inventory, name, each, teams) for name, each in outcomes.items()]
        ours = next(each for name, each in outcomes.items() if name != SITE)
        self.findings = findings_of(trace, recorded, ours) if recorded else None
        if comparable:
            real = real_outcome(trace, comparable, window)
            self.results.insert(0, measure(trace, comparable.inventory, REAL, real, teams))
            if own_machine:  # or else its placements would be drawn on the wrong nodes
                self.outcomes = {REAL: real} | outcomes
