"""The driver and the Hydra task: child processes in, rows out. Nothing here touches CUDA."""
