# @package _global_
# A sweep that trains the same voice in each precision. Set `recipe` for speech.
defaults:
  - override /recipe: mdn_svs

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      precision: fp32,bf16,fp16
