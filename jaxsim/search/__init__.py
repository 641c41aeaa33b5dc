"""Sweeps and design search."""
