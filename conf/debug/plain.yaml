# Stock torch operations in place of the fused ones.
plain_path: true
detect_anomaly: false
