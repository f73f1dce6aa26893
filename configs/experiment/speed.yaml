# @package _global_
# StreamingLLM's efficiency figure: time per token and memory of the sink cache, against recomputing its window and
# against the full cache. Sweep cache.budget or runner.batch_size to draw against those too.
defaults:
  - override /task: speed

hydra:
  sweeper:
    params:
      cache: full,sink,recompute

cache:
  budget: 256
sampling:
  max_new_tokens: 16
