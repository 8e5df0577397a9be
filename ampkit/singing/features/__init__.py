"""What singing models take in and give out."""
