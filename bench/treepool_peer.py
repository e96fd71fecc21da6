"""Run by `flux python`: places the steps on stdin with flux-core's TreePool, and prints each R_lite."""

import json
import sys

from flux.resource.TreePool import TreePool

work = json.load(sys.stdin)
pool = TreePool(work["R"])
pool.mark_up("all")
placed = {}
for job, jobspec in work["steps"]:
    if jobspec is None:
        pool.free(job)
    else:
        placed[job] = pool.alloc(job, pool.parse_resource_request(jobspec)).to_dict()["execution"]["R_lite"]
json.dump(placed, sys.stdout)
