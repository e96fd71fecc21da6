"""Kubernetes as a job manager: nodes are the inventory, pods are jobs, and a grant is a binding.

`client`, `watch` and `leader` talk to the API server. `objects` are its replies, from which `nodes`, `pods`
and `groups` keep a picture of the cluster. `peer` tells the scheduler of that picture in RFC 27 and 28,
and `binder`, `evictor` and `reporter` carry the answers back. `service` puts them together.

It may import `protocol`, `importers` and `formats`. Only `settings` is imported without the extra.
"""
