"""File objects, and fsspec's file systems, as the core's sources, sinks and directories."""

# Drivers need it, and it cannot be imported by a thread that has outlived the main one.
import concurrent.futures.thread  # noqa: F401
