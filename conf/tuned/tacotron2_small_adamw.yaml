# @package optimizer
weight_decay: 0.2
