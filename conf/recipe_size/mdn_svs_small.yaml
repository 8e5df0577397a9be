# @package _global_
# The size of the last nnsvs recipe for this model.
model:
  width: 128
data:
  batch_frames: 3200
