hyperparameters:
  global_batch_size: 48
  hidden_units: 128
  dropout: 0.2
  learning_rate: 3e-3
seed: 0
max_steps: 2000
validate_every: 500
metric: accuracy
mode: max
