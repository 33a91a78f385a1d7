hyperparameters:
  x: 1.2197921154327274
  fate: null
data: {}
seed: 0
deterministic: true
max_steps: 3
validate_every: 1
validation_steps: null
input_resume: auto
checkpoint_every: null
checkpoint_every_secs: 600
metric: loss
mode: min
keep_latest: 1
keep_best: 1
early_stopping:
  patience: null
  min_delta: 0
warm_start: null
workers: 1
hosts: null
max_restarts: 3
worker_timeout_secs: 600
accumulate_steps: 1
gradient_compression: false
precision: float32
loss_scale: dynamic
graph_rewrite: false
threads: null
profile_steps: null
search:
  method: asha
  max_trials: 16
  parallel: 1
  reduction_factor: 3
  min_steps: null
determined: {}
