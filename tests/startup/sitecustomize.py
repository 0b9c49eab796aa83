"""Python imports this in the processes that tests start. With torch, collecting garbage takes a third of their time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
