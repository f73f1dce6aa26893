# Each key's default stands on its field in harness/settings, harness/tasks or harness/cache/strategies.
# `python run.py --help` lists them. Each group's option is laid over the defaults, and an experiment over both.
defaults:
  - _self_
  - model: smollm2_135m
  - template: auto
  - sampling: greedy
  - cache: full
  - prompts: starter
  - task: generate
  - runner: default
  - experiment: null
  - override hydra/help: harness
