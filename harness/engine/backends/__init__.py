"""The back ends: each is one way to run a model's forward pass over a cache."""
