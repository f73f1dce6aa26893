_target_: harness.cache.Recompute
