_target_: harness.cache.KVzip
