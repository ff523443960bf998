# @package _global_
# One Slurm job with one card for each Hydra job. Add hydra.launcher.partition=... and the like.
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    mem_gb: 32
    timeout_min: 60
    array_parallelism: 16
