_target_: harness.cache.ExpectedAttention
