_target_: harness.cache.KNorm
