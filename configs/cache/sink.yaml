_target_: harness.cache.Sink
budget: 256 # the sinks included
sinks: 4
positions: cache # or original
