_target_: harness.cache.Window
