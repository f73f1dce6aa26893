"""The start of `--dry-run`: what can be said of a sweep before torch and the tokenizer load, which takes seconds."""

import json
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from harness.planning.cells import Cell
from harness.results.labels import as_typed, varying_keys
from harness.settings.applicability import effective_settings
from harness.terminal.escaping import printable
from harness.wording import counted

_MOST_VALUES = 12


def print_outline(cells: Sequence[Cell]) -> None:
    settings = [effective_settings(cell.settings) for cell in cells]
    distinct = len({json.dumps(values, sort_keys=True) for values in settings})
    prompt_counts = sorted({len(cell.prompts) for cell in cells})
    prompts = counted(prompt_counts[-1], "prompt")
    if len(prompt_counts) > 1:
        prompts = f"{prompt_counts[0]:,} to {prompts}"
    lines = [f"Plan: {counted(distinct, 'setting')} on {prompts}"]
    keys = [key for key in varying_keys(settings) if not key.endswith("sha256")]
    for key in ("cache.name", "template.kind", *keys):
        values = list(dict.fromkeys(as_typed(cell[key]) for cell in settings if key in cell))
        if len(values) > 1:
            name = key if key in keys else key.partition(".")[0]
            lines.append(f"  {name}: {', '.join(values[:_MOST_VALUES])}")
        if len(values) > _MOST_VALUES:
            lines[-1] += f" and {len(values) - _MOST_VALUES:,} more"
    Console(highlight=False).print(Text(printable("\n".join(lines) + "\n")))
