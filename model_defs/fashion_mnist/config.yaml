hyperparameters:
  global_batch_size: 96
  dropout: 0.2
  learning_rate: 4e-3
  decay_steps: 2500
seed: 0
max_steps: 2500
validate_every: 625
metric: accuracy
mode: max
