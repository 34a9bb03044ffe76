"""What to run for a call. It is pure: it sees no tensor and no device, only what all ranks share."""
