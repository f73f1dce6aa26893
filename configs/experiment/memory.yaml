# @package _global_
# Does the model recall a fact that the user stated inside the budget, and one from beyond it?
defaults:
  - override /prompts: memory

hydra:
  sweeper:
    params:
      cache: full,window,sink

cache:
  budget: 256
prompts:
  repeats: 4
runner:
  batch_size: 1
