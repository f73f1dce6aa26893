"""The typed settings of a run, with all that is known of each key. docs/configuration.md describes the keys."""

from harness.settings.model import ModelSettings, ResolvedModelSettings
from harness.settings.prompts import PromptSettings
from harness.settings.run import Settings, TemplateSettings
from harness.settings.sampling import SamplingSettings
from harness.settings.spec import RunSpec

__all__ = [
    "ModelSettings",
    "PromptSettings",
    "ResolvedModelSettings",
    "RunSpec",
    "SamplingSettings",
    "Settings",
    "TemplateSettings",
]
