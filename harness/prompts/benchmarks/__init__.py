"""The long-context benchmarks, each with its own prompts, limits and tasks. A prompt's category is its task."""
