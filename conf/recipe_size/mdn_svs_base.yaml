# @package _global_
# For a GPU, and an hour or more of singing.
model:
  width: 256
data:
  batch_frames: 20000
  gpu_frame_kb: 100
