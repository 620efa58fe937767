"""Makes garbage collection cheap in every Python process that the CPU tests start.

With Python's defaults, a short process spends a quarter of its time on searching torch's modules
for garbage, while it imports them and again when it exits.
"""

import gc
import sys


def freeze_until_the_library_is_imported(phase, info):
    """The library's own objects are still collected, so a process exits as a user's does."""
    if "fp8overlap._C" in sys.modules:
        gc.callbacks.remove(freeze_until_the_library_is_imported)
    elif phase == "stop":
        gc.freeze()


gc.callbacks.append(freeze_until_the_library_is_imported)
gc.set_threshold(20_000)
