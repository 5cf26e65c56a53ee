"""The parts of Checkpoint."""
