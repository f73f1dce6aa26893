"""The names behind the public API that tests of several subjects need. When one moves, only this file follows it.

A test whose subject is an internal module imports that module itself.
"""

from harness.analysis.decision import read_bounds
from harness.config.compose import Arguments, compose_sweep
from harness.config.hydra_bridge import Catalogue
from harness.devices import MemoryMeter
from harness.engine.backends.base import Feed
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.probe import choose_backend
from harness.engine.backends.recompute import RecomputeBackend
from harness.engine.loaded_model import LoadedModel
from harness.engine.loop import Engine
from harness.engine.models.checkpoint import open_checkpoint
from harness.engine.sampling import Sampler
from harness.files.text import text_sha256
from harness.metrics.marks import mark
from harness.prompts import read_source
from harness.prompts.templates.encoding import Encoder
from harness.providers.local.generate import GenerateDriver
from harness.records import Message, Prompt, PromptSpan
from harness.runner import recorder
from harness.runner.cells import CellReader
from harness.settings import ModelSettings, PromptSettings, SamplingSettings, TemplateSettings
from harness.settings.keys import KNOWN_KEYS
from harness.store.folders import claim_folder
from harness.store.migration import FORMAT_VERSION
from harness.views.charts.curves import curves
from harness.views.charts.saving import charts_of
from harness.views.display import DisplayTable, Entry
from harness.views.headline import headline
from harness.views.page.writing import write_page
from harness.views.pivot import pivot
from harness.views.tables import display_tables

__all__ = [
    "FORMAT_VERSION",
    "KNOWN_KEYS",
    "Arguments",
    "Catalogue",
    "CellReader",
    "DisplayTable",
    "Encoder",
    "Engine",
    "Entry",
    "Feed",
    "GenerateDriver",
    "LoadedModel",
    "MemoryMeter",
    "Message",
    "ModelSettings",
    "PackedBackend",
    "Prompt",
    "PromptSettings",
    "PromptSpan",
    "RecomputeBackend",
    "Sampler",
    "SamplingSettings",
    "TemplateSettings",
    "charts_of",
    "choose_backend",
    "claim_folder",
    "compose_sweep",
    "curves",
    "display_tables",
    "headline",
    "mark",
    "open_checkpoint",
    "pivot",
    "read_bounds",
    "read_source",
    "recorder",
    "text_sha256",
    "write_page",
]
