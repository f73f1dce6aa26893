"""The figures of a judge's verdicts, whether `judge` asked for them or `--scores` brought them."""
