_target_: harness.cache.Sink
