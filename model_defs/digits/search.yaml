# What `search digits` adds to config.yaml.
hyperparameters:
  hidden_units: {type: categorical, values: [8, 32, 128]}
  dropout: {type: float, min: 0, max: 0.6, count: 2}
  learning_rate: {type: log, min: 1e-5, max: 1e-1, count: 3}
max_steps: 1800
validate_every: 200
