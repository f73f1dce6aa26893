_target_: harness.cache.PyramidKV
