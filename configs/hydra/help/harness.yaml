app_name: harness
template: |
  Sweep generation settings and compare key-value caches.

  Usage: harness [-m] [GROUP=OPTION ...] [KEY=VALUE ...]    (or python run.py)

    harness experiment=sink_vs_full
    harness prompts.message='Why is the sky blue?'
    harness -m cache=full,sink cache.budget=64,128 prompts.limit=4
    harness task=score cache=sink prompts.path=book.txt

  Flags
    -m, --multirun      sweep over comma-separated values, range() and glob()
    --cfg job           print the settings of each run, and stop
    --config-dir DIR    look for more options in DIR
    --hydra-help        Hydra's other flags, and shell completion

  Groups
  $APP_CONFIG_GROUPS
  Keys
  $CONFIG
