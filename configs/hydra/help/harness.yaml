app_name: harness
template: |
  Sweep generation settings and compare key-value caches.

  Usage: harness [-m] [GROUP=OPTION ...] [KEY=VALUE ...]    (or python run.py)
         harness rerun PATH [KEY=VALUE ...] [--verify]      repeat a saved sweep or run
         harness resume PATH                                finish a saved sweep
         harness compare PATH ... [--baseline KEY=VALUE]    pair saved runs with a baseline
         harness compare PATH ... --metric NAME             rank their settings
         harness compare PATH ... --within kl=0.02          name the smallest cache within a bound
         harness report PATH ... [--scores FILE]            rebuild the tables and the page
         harness judge PATH ... judge.name=NAME             have a model judge the answers
         harness export PATH --format FORMAT --to DIR       fastchat, latex, markdown or mlflow
         harness plot PATH ... --x NAME --y NAME --to FILE  draw any figure against any key
         harness list [DIR]                                 list the sweeps below a folder
         harness diff A B                                   show what differs between two runs
         harness show PATH ... --id ID                      print a prompt whole, with each answer
         harness kept PATH ... [--id ID] [--turn N]         show what each cache kept of a turn
         harness chat [KEY=VALUE ...] [--json]              talk to a model
         harness templates [NAME ...]                       list templates, or show some
         harness COMMAND --help                             the flags of one command

    harness experiment=demo
    harness prompts.message='Why is the sky blue?'
    harness -m cache=full,sink cache.budget=64,128 prompts.limit=4
    harness task=score cache=sink prompts.path=book.txt

  Flags
    -m, --multirun      sweep over comma-separated values, range() and glob()
    --dry-run           show the runs, first prompt, memory and disk, and stop
    --config FILE       start from your YAML file or a saved config.yaml
    --KEY VALUE         set a key, with text as it is; this wins over all else
    --verbose           print each prompt, and a comparison's every table
    --trust-code        let a config file run outside code, or name a server
    --cfg job           print the settings of each cell, and stop
    --config-dir DIR    look for more options in DIR
    --hydra-help        Hydra's other flags, and shell completion

  Beyond one process
    hydra/launcher=joblib, hydra/launcher=submitit_slurm, hydra/sweeper=optuna

  Groups
  $APP_CONFIG_GROUPS
  Keys
  $CONFIG
