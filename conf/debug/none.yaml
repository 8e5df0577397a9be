plain_path: false
detect_anomaly: false
