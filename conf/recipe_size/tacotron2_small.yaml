# @package _global_
# Learns a voice from an hour of speech, in an hour or two on a laptop.
model:
  encoder_width: 192
  prenet_width: 128
  decoder_width: 256
  attention_width: 64
  attention_kernel: 15
  postnet_width: 128
  postnet_layers: 3
  encoder_dropout: 0.3
  postnet_dropout: 0.1
  synthesis_dropout: 0.1
  r: [6, 5, 4]
  r_every: ${corpus_or_demo:1000,100}
  ddc: true
  coarse_width: 128

loss:
  ddc_steps: 4000

data:
  batch_frames: ${corpus_or_demo:3600,1000}
  gpu_frame_kb: 100
  gpu_most_frames: 14400
  gpu_most_epochs: 125

train:
  max_steps: ${corpus_or_demo:10000,300}
  validate_every: ${corpus_or_demo:500,100}

scheduler:
  steps: ${corpus_or_demo:10000,300}
