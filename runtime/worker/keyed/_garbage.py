"""Fewer full garbage collections in a replica that holds many keys.

Python looks through every object each time their number has grown by a quarter. With 100,000 keys, that stops
the replica for half a second and finds nothing, because a key that leaves memory is in no cycle. So such a
replica collects young objects as usual, and all of them only when the memory for each key has doubled.
"""

import gc
import sys
from collections.abc import Callable

from actors import wire

MANY_KEYS = 5000
_CHECK_SECONDS = 1.0
_NEVER = 2**31 - 1


async def pace_full_collections(count_keys: Callable[[], int], changes: wire.ChangeNotifier) -> None:
    """`changes` must be notified when the count reaches `MANY_KEYS`."""
    # Python counts no blocks if it has been told to use another allocator.
    if not (without_keys := sys.getallocatedblocks()):
        return

    def blocks_per_key() -> float:
        return max(1, (sys.getallocatedblocks() - without_keys) / max(count_keys(), MANY_KEYS))

    while True:
        await changes.wait_until(lambda: count_keys() >= MANY_KEYS)
        needed, thresholds = blocks_per_key(), gc.get_threshold()
        if thresholds[2] == _NEVER:
            return  # Another replica of a simulated cluster does this for the process.
        gc.set_threshold(*thresholds[:2], _NEVER)
        try:
            while count_keys() >= MANY_KEYS:
                if blocks_per_key() > 2 * needed:
                    gc.collect()
                    needed = blocks_per_key()
                await wire.tick(_CHECK_SECONDS)
        finally:
            gc.set_threshold(*thresholds)
