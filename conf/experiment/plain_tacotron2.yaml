# @package _global_
# Speech with only the mel and stop losses: no coarse decoder, guided attention, SSIM or differences.
defaults:
  - override /recipe: tacotron2

model:
  ddc: false

loss:
  decoder_diff: 0.0
  postnet_diff: 0.0
  decoder_ssim: 0.0
  postnet_ssim: 0.0
  guided_attention: 0.0
