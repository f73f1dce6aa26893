# @package _global_
# Full, window and sink caches on one conversation several times their budget.
hydra:
  sweeper:
    params:
      cache: full,window,sink

cache:
  budget: 256
prompts:
  conversation: continuous
  limit: 9
sampling:
  max_new_tokens: 40
runner:
  batch_size: 1
