"""Triton kernels and their launchers, installed as `sweeper.kernels`."""
