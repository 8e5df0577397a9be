# @package _global_
# Singing with the mixture's likelihood as the only loss, and voicing as one of its columns.
defaults:
  - override /recipe: mdn_svs

model:
  tie_voicing: false

loss:
  mean_error: 0.0
  voicing: 0.0
