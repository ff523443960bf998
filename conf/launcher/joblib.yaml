# @package _global_
# The cards of this machine, one worker each. hydra.launcher.n_jobs changes the count.
defaults:
  - override /hydra/launcher: joblib
