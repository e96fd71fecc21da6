"""The Python client. These names are kept from release to release.

with Client() as client, client.allocate(nodes=2, gpus=4) as lease:
    print(lease.hosts, lease.gpus)
"""

from fluxsched.api.client.async_client import AsyncClient, make_jobspec
from fluxsched.api.client.blocking import Client, Lease
from fluxsched.api.client.lease import AsyncLease, JobEnded, LeaseEvent
from fluxsched.api.schema.messages import Event, Job, Notice, Resources, Scaled, UserUsage
from fluxsched.api.schema.rpc import ApiError, Code, Method, Unreachable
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
