"""From Python objects to the core's graph, and back."""
