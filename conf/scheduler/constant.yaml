name: constant
warmup: 50
final_ratio: 1.0
