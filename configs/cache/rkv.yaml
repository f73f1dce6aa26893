_target_: harness.cache.RKV
