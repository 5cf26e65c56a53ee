"""Tensors, devices, snapshots, random states, and filling a module."""
