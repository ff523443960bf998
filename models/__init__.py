"""The built-in workloads in readable PyTorch, installed as `sweeper.models`."""
