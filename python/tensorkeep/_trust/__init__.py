"""The trust policy, its tables and its recipes."""
