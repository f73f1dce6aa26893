"""Speed and memory beside peers. `make bench` runs them, and docs/speed.md has the figures."""
