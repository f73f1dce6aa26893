# @package _global_
# One conversation that grows to many times the budget. The user states 15 facts, and asks for each a while later.
defaults:
  - override /prompts: memory

hydra:
  sweeper:
    params:
      cache: full,window,sink

cache:
  budget: 256
prompts:
  conversation: continuous
  repeats: 3
runner:
  batch_size: 1
