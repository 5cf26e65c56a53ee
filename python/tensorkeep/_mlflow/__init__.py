"""The parts of the MLflow plugin."""
