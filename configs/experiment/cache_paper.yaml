# @package _global_
# Five methods at three ratios, against the full cache. docs/cache_paper.md walks through it.
defaults:
  - override /prompts: needles

hydra:
  sweeper:
    params:
      cache: full,sink,snapkv,keydiff,expected_attention,kvzip
      cache.ratio: 0.25,0.5,0.75

cache:
  schedule: before_question
prompts:
  subset: single
  lengths: [256, 512, 1024]
