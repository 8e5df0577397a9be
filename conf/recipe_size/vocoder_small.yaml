# @package _global_
# Learns from an hour of sound, in under an hour on a laptop.
model:
  width: 160
  blocks: 4
  pitch_width: 96
  pitch_blocks: 3
  critic_width: 16
  critic_top_hz: 8000.0

loss:
  adversarial_from: 2500

data:
  crop_frames: 40
  batch_frames: 320
  gpu_frame_kb: 360
  gpu_most_frames: 1280
  gpu_most_epochs: 30

train:
  max_steps: 7000
  validate_every: 500

scheduler:
  steps: 7000
