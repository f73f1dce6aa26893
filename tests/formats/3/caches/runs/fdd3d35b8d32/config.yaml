model:
  name: /tmp/tmp6rps73cn/model
  revision: null
  sha256: "7e47d011ea18d1641bde1ca2cf6ee921850c658e3c3049671d034fdca66ac40e"
  dtype: float32
  device: cpu
  attention: auto
  kernels: auto
  cuda_graphs: false
  num_gpus: 1
  max_gpu_memory: null
  cpu_offloading: false
  max_cpu_memory: null
  load_8bit: false
  load_4bit: false
  random_weights: false
  adapters: []
  adapter_revisions: []
  trust_remote_code: false
template:
  kind: tokenizer
  variant: null
  system: null
  kwargs: {}
  date: null
  history: append
sampling:
  from_checkpoint: false
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  typical_p: 1.0
  epsilon_cutoff: 0.0
  eta_cutoff: 0.0
  top_n_sigma: 0.0
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
  no_repeat_ngram_size: 0
  suppress_tokens: []
  processors: {}
  max_new_tokens: 5
  min_new_tokens: 0
  max_length: null
  stop: []
  num_beams: 1
  length_penalty: 1.0
  early_stopping: false
  samples: 1
cache:
  _target_: harness.cache.TOVA
  name: tova
  bits: null
  budget: 16
  ratio: null
  schedule: while_decoding
  allocation: uniform
prompts:
  sha256: c1785f15666c87502834087a3a67ccd3949ebe9b7f9222847a37a40e0ce755a2
  path: /tmp/tmp6rps73cn/prompts.jsonl
  message: null
  dataset: null
  benchmark: null
  file_type: auto
  encoding: null
  sheet: null
  header: true
  field: null
  format: null
  id_field: null
  category_field: null
  reference_field: null
  choice_key: auto
  recorded: references
  answer_prefix: null
  shots: 0
  own_limits: true
  skip_invalid: false
  categories: []
  sample: null
  limit: null
  conversation: separate
task:
  kind: generate
runner:
  batch_size: auto
  chunk_size: 256
  stream: false
  verbose: false
  compare: true
  report: false
  on_overflow: stop
seed: 0
out: null
metrics:
- name: letters
  _target_: sample_code.letters
