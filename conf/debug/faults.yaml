# @package _global_
# A short demo in fp16, with an overflow at one step and a NaN in one clip.
precision: fp16
debug:
  plain_path: false
  detect_anomaly: false
  faults: true
train:
  max_steps: 30
