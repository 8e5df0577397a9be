# @package optimizer
lr: 2.0e-3
