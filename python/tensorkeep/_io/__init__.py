"""File objects, and fsspec's file systems, as the core's sources, sinks and directories."""
