# @package _global_
# All of MT-Bench as one streamed conversation through a sink cache.
defaults:
  - override /template: user_assistant
  - override /sampling: nucleus
  - override /cache: sink
  - override /prompts: mt_bench

cache:
  budget: 256
  sinks: 2
prompts:
  conversation: continuous
sampling:
  max_new_tokens: 1000
runner:
  stream: true
