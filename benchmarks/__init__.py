"""Speed and memory beside peers. `make bench` runs them, and docs/measurements.md has the figures."""
