"""Arithmetic on measured data. Nothing here imports torch."""
