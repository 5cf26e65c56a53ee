"""What the two Flyte plugins share."""
