# @package _global_
precision: auto
