"""The scheduler's one deterministic core: events in, decisions out, with no socket, clock or randomness.

This is its only door. `Core.apply` and `Core.decide` change it; everything else here only reads.
docs/architecture.md gives the theory and the layers.
"""

from fluxsched.core.accounts.directory import NOBODY, Directory
from fluxsched.core.engine.core import Core
from fluxsched.core.engine.records import Running, Snapshot, Waiting
from fluxsched.core.jobs.job import HoldingChange, PendingJob, RunningJob
from fluxsched.core.model import decisions, events, teams
from fluxsched.core.model.amounts import Amounts, StockUse, Totals
from fluxsched.core.model.decisions import (
    Cancelled,
    Continue,
    Decision,
    Deny,
    Evict,
    Grant,
    Hibernate,
    Refused,
    Remember,
    Stop,
)
from fluxsched.core.model.events import Event, Inventory
from fluxsched.core.model.job_state import LEAVING, STOPPED, InvariantError, JobState
from fluxsched.core.model.orders import QueuedJob, QueueOrder, load_order
from fluxsched.core.model.placement import NodeShare, Placement
from fluxsched.core.model.settings import POLICIES, PolicyName, QueueSpec, Settings
from fluxsched.core.model.slices import Late, Slices, finish
from fluxsched.core.model.teams import AccountSettings, Limits, Team
from fluxsched.core.policies.prediction import StartPredictor
from fluxsched.core.queries import status, team_status
from fluxsched.core.queries.annotations import Annotation, Annotator
from fluxsched.core.queries.plan import Upcoming, next_to_end, upcoming
from fluxsched.core.queries.why import Explanation, explain_wait
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.node_type import NodeType
from fluxsched.core.resources.topology_level import first
from fluxsched.core.timeline.calendar import Reservation

__all__ = [
    "LEAVING",
    "NOBODY",
    "POLICIES",
    "STOPPED",
    "AccountSettings",
    "Amounts",
    "Annotation",
    "Annotator",
    "Cancelled",
    "Cluster",
    "Continue",
    "Core",
    "Decision",
    "Deny",
    "Directory",
    "Event",
    "Evict",
    "Explanation",
    "Grant",
    "Hibernate",
    "HoldingChange",
    "InvariantError",
    "Inventory",
    "JobState",
    "Late",
    "Limits",
    "NodeShare",
    "NodeType",
    "PendingJob",
    "Placement",
    "PolicyName",
    "QueueOrder",
    "QueueSpec",
    "QueuedJob",
    "Refused",
    "Remember",
    "Reservation",
    "Running",
    "RunningJob",
    "Settings",
    "Slices",
    "Snapshot",
    "StartPredictor",
    "StockUse",
    "Stop",
    "Team",
    "Totals",
    "Upcoming",
    "Waiting",
    "decisions",
    "events",
    "explain_wait",
    "finish",
    "first",
    "load_order",
    "next_to_end",
    "status",
    "team_status",
    "teams",
    "union",
    "upcoming",
]
