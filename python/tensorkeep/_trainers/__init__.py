"""What the plugins for transformers' Trainer and for Lightning are made of."""
