import subprocess
import sys

# In a process of its own, since the collector's state is global.
PROGRAM = """
import gc, weakref
from fluxsched.daemon.service.collector import collect_everything, keep_collections_short

class Ring(list):
    pass

keep_collections_short()
gc.disable()  # or automatic collections freeze the ring in parts, and the last part may be quick
before = gc.get_freeze_count()
ring = Ring([] for _ in range(1_000_000))
ring.append(ring)
gc.collect()
assert gc.get_freeze_count() > before + 900_000
alive = weakref.ref(ring)
del ring
gc.collect()
assert alive() is not None
collect_everything()
assert alive() is None
"""


REPLACING = """
import gc
from fluxsched.daemon.service.collector import collect_after, keep_collections_short

items = [[] for _ in range(100_000)]
keep_collections_short()
for turn in range(0, len(items), 500):
    for at in range(turn, turn + 500):
        items[at] = []
    collect_after(1.0)
assert len(gc.get_objects(0)) < 1000
"""


def test_objects_that_replace_others_do_not_pile_up_for_one_long_collection():
    done = subprocess.run([sys.executable, "-c", REPLACING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_survivors_of_a_slow_collection_are_frozen_and_can_still_be_collected():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
