_target_: harness.cache.Recompute
budget: 256
