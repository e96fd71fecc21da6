"""The JSON payloads between a scheduler and a job manager. The schemas in proto/ are made from these."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from fluxsched.core import AccountSettings
from fluxsched.formats.resource_set import R, RLite, Time
from fluxsched.formats.topology import Topology

JobId = Annotated[int, Meta(ge=0)]
Priority = Annotated[int, Meta(ge=0, le=2**32 - 1)]
SignedPriority = Annotated[int, Meta(ge=-(2**31), le=2**32 - 1)]  # a pod's may be negative

SUCCESS, ANNOTATE, DENY, CANCEL = range(4)


class _Payload(Struct, omit_defaults=True, gc=False):
    pass


class AcquireResponse(_Payload):
    """The first response has `resources` and `up`; later ones have what changed.

    Beyond the RFCs: the nodes in `add` join, or replace those of the same ranks. `topology` describes the
    nodes of `resources` or `add`, in place of a `scheduling` key. With `growing` in the first response, a
    job that fits no node waits for one to join. `accounts` are the job manager's teams, caps and fair share.
    """

    resources: R | None = None
    up: str = ""
    down: str = ""
    shrink: str = ""
    property_add: dict[str, str] = field(default_factory=dict, name="property-add")
    property_remove: dict[str, str] = field(default_factory=dict, name="property-remove")
    expiration: Time | None = None
    add: R | None = None
    topology: Topology | None = None
    growing: bool = False
    accounts: AccountSettings | None = None


class HelloRequest(_Payload):
    partial_ok: bool = field(default=False, name="partial-ok")


class HelloResponse(_Payload):
    """One job that holds resources. Without a broker it also carries the job's `R` and `jobspec`.

    `paused` is beyond the RFCs: the job has been told to stop, and waits for the scheduler's SIGCONT.
    So is `permanent`: the job is not expected ever to end, like a Kubernetes DaemonSet's pod.
    So is `sched.adopt`, which brings the same news later, of a job that somebody else has placed.
    """

    id: JobId
    priority: SignedPriority
    userid: int
    t_submit: float
    free: str = ""
    R: Raw = Raw()
    jobspec: Raw = Raw()
    paused: bool = False
    permanent: bool = False


class ReadyRequest(_Payload):
    mode: Literal["unlimited"]


class ReadyResponse(_Payload):
    """`count` allocs follow at once."""

    count: int


class AllocRequest(_Payload):
    id: JobId
    priority: SignedPriority
    userid: int
    jobspec: Raw
    t_submit: float | None = None


class SchedNotes(_Payload):
    """An absent key is unchanged, and null removes it."""

    t_estimate: float | UnsetType | None = UNSET
    reason_pending: str | UnsetType | None = UNSET


class Annotations(_Payload):
    sched: SchedNotes


class AllocResponse(_Payload):
    """`type` is 0 (success, with `R`), 1 (annotate), 2 (deny, with `note`) or 3 (cancel)."""

    id: JobId
    type: Annotated[int, Meta(ge=SUCCESS, le=CANCEL)]
    R: Raw = Raw()
    annotations: Annotations | None = None
    note: str = ""


class FreedExecution(_Payload):
    R_lite: list[RLite]


class FreedSet(_Payload):
    """An R, of which only the ranks are read."""

    execution: FreedExecution


class FreeRequest(_Payload):
    """`R` is read only where the free is not final."""

    id: JobId
    R: Raw = Raw()
    final: bool = False


class CancelRequest(_Payload):
    id: JobId


class PrioritizeRequest(_Payload):
    jobs: list[tuple[JobId, SignedPriority]]


class ExpirationRequest(_Payload):
    """0 means no expiration. With `clamp`, beyond the RFCs, a reservation in the way cuts it short."""

    id: JobId
    expiration: Time
    clamp: bool = False


class ExpirationResponse(_Payload):
    """Only to a request with `clamp`: the expiration that the job has now."""

    expiration: Time


class FeasibilityRequest(_Payload):
    """With `userid`, that user's team and limits count too."""

    jobspec: Raw
    userid: int | None = None


class ResourceStatusResponse(_Payload):
    all: R
    allocated: R
    down: R


class RaiseRequest(_Payload):
    """End a job. It holds its resources until the job manager frees them."""

    id: JobId
    severity: int
    type: str
    note: str


class KillRequest(_Payload):
    """Signal a job. For SIGSTOP and SIGCONT the response is taken as the confirmation."""

    id: JobId
    signum: int


class HibernateRequest(_Payload):
    """Beyond the RFCs: signal the job, and within `grace` seconds free it and ask for it again.

    On ENOSYS the scheduler sends the signal itself, and ends the job after the grace time.
    """

    id: JobId
    signum: int
    grace: float
    note: str


MESSAGES: dict[str, tuple[Any, Any]] = {
    "resource.acquire": (None, AcquireResponse),
    "job-manager.sched-hello": (HelloRequest, HelloResponse),
    "job-manager.sched-ready": (ReadyRequest, ReadyResponse),
    "job-manager.raise": (RaiseRequest, None),
    "job-manager.kill": (KillRequest, None),
    "job-manager.hibernate": (HibernateRequest, None),
    "sched.alloc": (AllocRequest, AllocResponse),
    "sched.adopt": (HelloResponse, None),
    "sched.free": (FreeRequest, None),
    "sched.cancel": (CancelRequest, None),
    "sched.prioritize": (PrioritizeRequest, None),
    "sched.expiration": (ExpirationRequest, ExpirationResponse),
    "sched.resource-status": (None, ResourceStatusResponse),
    "feasibility.check": (FeasibilityRequest, None),
}
"""Each topic's request and response payload."""
