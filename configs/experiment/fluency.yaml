# @package _global_
# One conversation that grows to many times the budget. Each question is about the passage just before it, so a cache
# needs to stay fluent, and to remember little.
defaults:
  - override /prompts: reading

hydra:
  sweeper:
    params:
      cache: full,window,sink

cache:
  budget: 256
prompts:
  conversation: continuous
sampling:
  max_new_tokens: 64
runner:
  batch_size: 1
