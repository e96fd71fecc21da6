"""Keeps Python's garbage collector from stalling the loop.

A full collection visits every container that is alive, which takes half a second with a deep queue of
unlike jobs. So whatever survives a slow collection is frozen, and later ones visit only what is newer.
"""

import gc
import time
from contextlib import suppress

_SLOW = 0.002  # seconds
_OLDEST = 2
_THRESHOLDS = (700, 10, 1)  # Python's own, but for more frequent and so shorter full collections


class _Freezer:
    def __init__(self) -> None:
        self.began = 0.0
        self.has_frozen = False

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self.began = time.process_time()
        elif info["generation"] == _OLDEST and time.process_time() - self.began > _SLOW:
            gc.freeze()
            self.has_frozen = True


_freezer = _Freezer()


def keep_collections_short() -> None:
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    if _freezer not in gc.callbacks:
        gc.callbacks.append(_freezer)


def collect_after(worked: float) -> None:
    """Python collects only once allocations outnumber frees, so work that replaces objects piles them up."""
    if worked > _SLOW and _freezer in gc.callbacks:
        _, younger, older = gc.get_count()
        gc.collect(_OLDEST if older > _THRESHOLDS[2] else 1 if younger > _THRESHOLDS[1] else 0)


def collect_everything() -> None:
    """Frozen garbage is never found, so call this where much was dropped and a stall is due anyway."""
    if _freezer.has_frozen:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        _freezer.has_frozen = False


def return_memory() -> None:
    """glibc keeps what was freed, such as the tens of megabytes that reading a large inventory takes."""
    import ctypes

    with suppress(AttributeError, OSError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
