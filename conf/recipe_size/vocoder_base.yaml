# @package _global_
# For many hours of sound, on one GPU.
model:
  width: 512
  blocks: 8
  pitch_width: 192
  pitch_blocks: 4
  critic_width: 32
  critic_top_hz: 48000.0

loss:
  adversarial_from: 20000

data:
  crop_frames: 64
  batch_frames: 2048
  gpu_frame_kb: 780

train:
  max_steps: 200000
  validate_every: 2500

scheduler:
  steps: 200000
  warmup: 1000
