# @package _global_
# Three caches that compress while they answer, against the full one. docs/reasoning.md walks through it.
# ${trial_or:A,B} is A for the built-in prompts or a SmolLM2 model, and B for other prompts with another model.
defaults:
  - override /prompts: sums

hydra:
  sweeper:
    params:
      cache: full,sink,keydiff,rkv
      cache.budget: ${trial_or:48,512},${trial_or:64,1024},${trial_or:96,2048}
      cache.interval: ${trial_or:16,64},${trial_or:24,128},${trial_or:32,256}
zip: [cache.budget, cache.interval]

cache:
  schedule: periodic  # for sink too, so that all three hold equally many tokens at every step
prompts:
  limit: ${trial_or:12,null}
sampling:
  temperature: 0.6
  top_p: 0.95
  samples: ${trial_or:2,4}
  max_new_tokens: ${trial_or:256,32768}
