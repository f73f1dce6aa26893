_target_: harness.cache.KeyDiff
