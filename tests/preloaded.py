"""The slow imports, which a process does once before it forks the commands of `tests.processes`. It runs nothing."""

import gc
import importlib
import pkgutil

import numba.core.registry
import transformers.models.llama.modeling_llama  # noqa: F401
from hydra.core.plugins import Plugins

import harness
import tests.driving  # the module of a test's `prepare` imports it
import tests.processes  # noqa: F401

for module in pkgutil.walk_packages(harness.__path__, "harness."):
    importlib.import_module(module.name)
# These import more when they are first used.
Plugins.instance()
numba.core.registry.cpu_target.target_context.refresh()
gc.freeze()
