name: linear
warmup: 50
final_ratio: 0.05
