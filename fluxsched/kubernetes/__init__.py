"""Kubernetes as a job manager: nodes are the inventory, pods are jobs, and a grant is a binding.

- Reading: `client`, `watch` and `objects` feed the `picture`, which holds `nodes`, `pods` (each with its
  `demands` and `constraints`), `groups` and `volumes`, and notes what every change touches.
- Asking: `peer` tells the scheduler the difference, in RFC 27 and 28. `inventory` describes the nodes, and
  `wishes` and `jobspecs` the pods. The scheduler knows no labels or taints: `node_sets` gives each class of
  pod one property, after `repulsion` and `locks` have dealt with ports and anti-affinity.
- Writing: `binder` checks grants and binds, `evictor` preempts, and `reporter` explains, with `wording`
  and `group_status`. All go through `writer`.
- `service` runs one `term` of all this whenever `leader` holds the Lease.

It may import `protocol`, `importers` and `formats`. Only `settings` is imported without the extra.
"""
