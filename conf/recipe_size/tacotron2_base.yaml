# @package _global_
# The published model, with a schedule for LJSpeech's 24 hours on one GPU.
model:
  encoder_width: 512
  prenet_width: 256
  decoder_width: 1024
  attention_width: 128
  attention_kernel: 31
  postnet_width: 512
  postnet_layers: 5
  encoder_dropout: 0.5
  postnet_dropout: 0.5
  synthesis_dropout: 0.5
  r: [5, 4, 3, 2, 1]
  r_every: 15000
  ddc: false
  coarse_width: 1024

loss:
  ddc_steps: 60000

data:
  batch_frames: 24000
  gpu_frame_kb: 510

train:
  max_steps: 150000
  validate_every: 2500
  rehearse: true

scheduler:
  steps: 150000
  warmup: 1000
