model:
  name: small
  server: openai
  url: "http://127.0.0.1:37487/v1"
  api_key_env: null
  timeout_s: 300.0
  retries: 6
  fields: {}
template:
  kind: auto
  variant: null
  system: null
  kwargs: {}
  date: null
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
  stream: false
  verbose: false
  compare: true
  report: false
  on_overflow: stop
seed: 0
out: null
