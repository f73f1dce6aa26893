# @package _global_
# Temperature against min_p, with worked examples and several samples. docs/decoding.md walks through it.
defaults:
  - override /prompts: sums

prompts:
  shots: 3
sampling:
  samples: 8
  max_new_tokens: 40
hydra:
  sweeper:
    params:
      sampling.temperature: 0.5,1.0,2.0
      sampling.min_p: 0.0,0.1,0.3
