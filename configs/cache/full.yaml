_target_: harness.cache.Full
