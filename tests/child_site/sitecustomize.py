"""Every Python that a test starts runs this. Collecting among torch's imports, and again at exit, takes it seconds."""

import atexit
import gc

gc.set_threshold(70_000)  # not the command line's, so that a test would see that one being set
atexit.register(gc.freeze)
