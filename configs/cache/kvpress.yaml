_target_: harness.cache.KVPress
seed: ${seed}
