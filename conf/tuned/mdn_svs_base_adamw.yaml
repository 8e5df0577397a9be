# @package optimizer
lr: 2.0e-3
weight_decay: 0.3
