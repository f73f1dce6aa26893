_target_: harness.cache.Window
budget: 256
positions: cache # or original
