name: noam
warmup: 4000
final_ratio: 0.05  # Unused, unless the run is resumed with another schedule.
