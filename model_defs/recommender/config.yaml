hyperparameters:
  global_batch_size: 768
  dimension: 32
  hidden_units: 16
  penalty: 0.1
  table_learning_rate: 0.1
  tower_learning_rate: 1e-4
seed: 0
max_steps: 1000
validate_every: 250
metric: rmse
