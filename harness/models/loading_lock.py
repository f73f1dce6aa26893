"""Lets threads load their models one at a time.

While transformers builds a model, it changes torch's default dtype and patches torch's modules for the whole process.
Two threads that did so at once would each put back what the other had set.
"""

import threading

LOADING = threading.RLock()
