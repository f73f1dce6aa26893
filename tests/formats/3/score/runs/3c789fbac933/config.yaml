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
cache:
  _target_: harness.cache.Full
  name: full
  bits: null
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
  skip_invalid: false
  categories: []
  sample: null
  limit: null
task:
  kind: score
  max_tokens: 4096
  score_from: 1
runner:
  batch_size: auto
  chunk_size: 256
  verbose: false
  compare: true
  report: false
  on_overflow: stop
seed: 0
out: null
