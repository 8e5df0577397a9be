name: cosine
warmup: 50
final_ratio: 0.05
