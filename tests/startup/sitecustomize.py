"""Python imports this in the processes that tests start. With torch, collecting garbage takes a fifth of their start."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
