# @package _global_
# Temperature against top_p. Greedy decoding reads no top_p, so the 8 cells make 7 runs, which share batches.
hydra:
  sweeper:
    params:
      sampling.temperature: 0,0.4,0.8,1.2
      sampling.top_p: 0.8,0.95

prompts:
  limit: 4
sampling:
  max_new_tokens: 48
