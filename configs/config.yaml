# Each group's option is laid over the values below, and an experiment over both.
# A key that does not apply to a run, such as cache.budget under cache=full, is dropped from it.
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

model:
  revision: null # a branch, tag or commit on the hub
  dtype: auto # float32, float16, bfloat16
  device: auto # cpu, cuda, cuda:N, mps
  attention: auto # sdpa, eager, flash_attention_2
  kernels: auto # torch turns off the native kernels for a CPU
  cuda_graphs: false # true replays each decode step as a CUDA graph
  num_gpus: 1
  max_gpu_memory: null # of weights on each GPU, such as 13GiB
  cpu_offloading: false # weights that the GPUs cannot hold stay in main memory
  max_cpu_memory: null # weights beyond it stay on disk
  load_8bit: false
  adapters: [] # LoRA folders or hub ids
  trust_remote_code: false

template:
  system: null # null keeps the template's own
  history: append # or render
  name: null # for template=fastchat
  path: null # for template=jinja
  kwargs: {} # Jinja variables such as enable_thinking

sampling:
  temperature: 0.0 # 0 is greedy
  top_k: 0 # 0 is off
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: auto # 1.2 for T5 models, else 1
  max_new_tokens: 256
  min_new_tokens: 0
  max_length: null # of the whole stream
  stop: []
  num_beams: 1
  length_penalty: 1.0 # for beam search
  early_stopping: false # for beam search; true, never
  samples: 1

cache:
  budget: 256 # the sinks included
  sinks: 4
  positions: cache # or original
  bits: null # 8 or 4
  recent: null # for h2o; null is half of the budget
  window: null # for snapkv; null is 32
  pooling: 7 # for snapkv

prompts:
  path: null # your file, in place of the set
  message: null # one prompt, in place of the set
  input: null
  file_type: auto # json, csv, tsv, xlsx, parquet, yaml, text
  encoding: null # for text that is not Unicode or Windows-1252
  sheet: null # of a workbook
  field: null # that holds the prompt
  format: null # builds the prompt from fields: '{context} {question}'
  id_field: null # none numbers the prompts
  category_field: null
  reference_field: null
  recorded: references # or history: what a file's assistant messages are
  skip_invalid: false
  categories: []
  sample: null # so many prompts at random
  sample_seed: 0
  limit: null
  conversation: separate # or continuous

task:
  max_tokens: 4096 # for task=score: read from each text
  score_from: 1 # for task=score: earlier tokens are fed and not scored
  distances: [64, 128, 192, 384, 768] # for task=recall, in tokens
  trials: 8 # for task=recall: facts at each distance

seed: 0
out: null # null makes a dated folder under outputs/; a folder with results is resumed
metrics: [] # your own, as module.function or {_target_: module.Class, ...}
objective: null # for hydra/sweeper=optuna: a column of the summary
