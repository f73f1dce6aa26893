model:
  name: /tmp/plugin_sample/model
  revision: null
  sha256: a3eeeb9f0232938cf3be0163b8e6c22241e88cb5d941fed35c4c9eab6cb46102
  dtype: float32
  device: cpu
  attention: auto
  kernels: auto
  num_gpus: 1
  max_gpu_memory: null
  cpu_offloading: false
  max_cpu_memory: null
  load_8bit: false
  adapters: []
  adapter_revisions: []
  trust_remote_code: false
template:
  kind: tokenizer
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
  repetition_penalty: 1.0
  max_new_tokens: 4
  min_new_tokens: 0
  max_length: null
  stop: []
  num_beams: 1
  length_penalty: 1.0
  early_stopping: false
  samples: 1
cache:
  _target_: own_keys.OwnKeys
  name: ownkeys
  bits: null
  budget: 8
  ratio: 2.5
  schedule: square
prompts:
  sha256: cad7dab0f068f177c5bce4bc727fe3701adca10b0d48186e8a44596597a856b3
  path: /tmp/plugin_sample/prompts.jsonl
  message: null
  file_type: auto
  encoding: null
  sheet: null
  field: null
  format: null
  id_field: null
  category_field: null
  reference_field: null
  recorded: references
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
  compare: false
  report: false
  on_overflow: stop
seed: 0
out: null
