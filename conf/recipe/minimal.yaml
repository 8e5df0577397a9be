# @package _global_
defaults:
  - own
  - _self_

recipe: minimal
