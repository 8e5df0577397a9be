# @package _global_
# Twenty steps and two validations, to see that a corpus and a machine work. Set `recipe` for speech.
defaults:
  - override /recipe: mdn_svs

train:
  max_steps: 20
  validate_every: 10
  log_every: 1

scheduler:
  steps: 20
  warmup: 5
