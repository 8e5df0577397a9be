# Slow. A skipped step names the operation whose backward pass made the NaN.
plain_path: true
detect_anomaly: true
