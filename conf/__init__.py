"""Hydra configs, installed as `sweeper.conf`."""
