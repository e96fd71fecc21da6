"""The Python client. These names are kept from release to release.

with Client() as client, client.allocate(nodes=2, gpus=4) as lease:
    print(lease.hosts, lease.gpus)
"""

from fluxsched.api.client.async_client import AsyncClient
from fluxsched.api.client.blocking import Client, Gang, Lease
from fluxsched.api.client.gang import AsyncGang
from fluxsched.api.client.jobspecs import make_jobspec
from fluxsched.api.client.lease import AsyncLease, JobEnded, LeaseEvent
from fluxsched.api.schema.messages import Event, Job, Notice, Resources, Scaled, UserUsage
from fluxsched.api.schema.rpc import ApiError, Code, Method, Unreachable
from fluxsched.formats.errors import FluxschedError

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncGang",
    "AsyncLease",
    "Client",
    "Code",
    "Event",
    "FluxschedError",
    "Gang",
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
