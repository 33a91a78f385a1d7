hyperparameters:
  global_batch_size: 384
  hidden_units: [64, 32]
  wide_learning_rate: 1.0
  deep_learning_rate: 3e-3
seed: 0
max_steps: 2000
validate_every: 500
metric: auc
mode: max
