"""The start of `--dry-run`: what can be said of a sweep before torch and the tokenizer load, which takes seconds."""

import json
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from harness.planning.cells import Cell
from harness.planning.run_ids import effective_settings
from harness.results.compare.baselines import as_typed
from harness.results.labels import varying_keys
from harness.terminal.escaping import printable

_MOST_VALUES = 12


def print_outline(cells: Sequence[Cell]) -> None:
    settings = [effective_settings(cell.settings) for cell in cells]
    distinct = len({json.dumps(values, sort_keys=True) for values in settings})
    counts = " to ".join(
        f"{count:,}" for count in sorted({end(len(cell.prompts) for cell in cells) for end in (min, max)})
    )
    lines = [f"Plan: {distinct:,} setting{'s' * (distinct != 1)} on {counts} prompt{'s' * (counts != '1')}"]
    keys = varying_keys([{"settings": values} for values in settings])
    for key in ("cache.name", "template.kind", *(key for key in keys if not key.endswith("sha256"))):
        values = list(dict.fromkeys(as_typed(own[key]) for own in settings if key in own))
        if len(values) > 1:
            more = f" and {len(values) - _MOST_VALUES:,} more" * (len(values) > _MOST_VALUES)
            lines.append(f"  {key if key in keys else key.partition('.')[0]}: {', '.join(values[:_MOST_VALUES])}{more}")
    Console(highlight=False).print(Text(printable("\n".join(lines) + "\n")))
