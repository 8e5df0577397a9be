# @package _global_
# The size of the last nnsvs recipe for this model.
model:
  width: 128
data:
  batch_frames: 3200
  gpu_frame_kb: 75
  gpu_most_frames: 6400
  gpu_most_epochs: 55
