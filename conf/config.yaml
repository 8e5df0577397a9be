defaults:
  - _self_
  - precision: auto
  - optimizer: adamw
  - scheduler: cosine
  - size: small
  - recipe: null
  - optional recipe_size: ${recipe}_${size}
  - optional tuned: ${recipe}_${size}_${optimizer}
  - debug: none
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

device: auto
seed: 0
run: null
init_from: null
init_unpickle: false

data:
  root: null
  cache: null
  encoding: null
  batch_size: null
  gpu_frame_kb: null
  gpu_most_frames: null
  gpu_most_epochs: null
  exclude: []
  valid: []
  workers: null
  prepare_workers: null

train:
  max_epochs: null
  max_minutes: null
  patience: null
  checkpoint_every: 1000
  log_every: 10
  keep: 2
  accumulate: 1
  ema_decay: 0.999
  tf32: false
  rehearse: false
  compile: false

guard:
  retry: true
  max_grad_norm: 1.0
  growth_interval: 2000
  islands: []
  max_skips_in_a_row: 25
  max_recent_skips: 100
  promote: true
  quarantine: 0.02
  incident_mb: 1000
  spike_factor: 50.0
  max_rollbacks: 3

hydra:
  # A run writes its own config.yaml. Unless the user names them, cli/ chooses Hydra's folders.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  job:
    chdir: false
