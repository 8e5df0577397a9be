# @package _global_
# What a user's own recipe starts from. Its class's `defaults` are laid over this.
recipe: own
model: {}
loss: {}

data:
  batch_frames: 2000
  # A worker process needs a dataset that can be pickled, which is for its author to say.
  workers: 0

train:
  max_steps: 1000
  validate_every: 100
  monitor: loss

scheduler:
  steps: 1000
