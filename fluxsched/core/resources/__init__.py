"""The cluster's hardware, and what is free of it.

Nodes that are alike share one `NodeType`, and sets of nodes are bitmaps, so the cost of a question follows
the request and never the size of the cluster. Only a partly used node has a record of its own, a `NodeShare`:
masks for whole cores and GPUs, thousandths for shared ones, memory, and counts. Stocks that are in no node,
such as a chassis' drives or licences, are `Pools`. A drained device stays free; the matcher keeps off it.

It may import `core.model` and `formats`.
"""
