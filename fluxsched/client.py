"""The Python client. These names are kept from release to release.

with Client() as client, client.allocate(nodes=2, gpus=4) as lease:
    print(lease.hosts, lease.gpus)
"""

from fluxsched.api.async_client import AsyncClient, make_jobspec
from fluxsched.api.blocking import Client, Lease
from fluxsched.api.lease import AsyncLease, JobEnded, LeaseEvent
from fluxsched.api.messages import Event, Job, Notice, Resources, Scaled, UserUsage
from fluxsched.api.rpc import ApiError, Code, Method, Unreachable
from fluxsched.formats.errors import FluxschedError

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncLease",
    "Client",
    "Code",
    "Event",
    "FluxschedError",
    "Job",
    "JobEnded",
    "Lease",
    "LeaseEvent",
    "Method",
    "Notice",
    "Resources",
    "Scaled",
    "Unreachable",
    "UserUsage",
    "make_jobspec",
]
