# @package _global_
# S4 DPLR at three paired shapes.
hydra:
  sweeper:
    params:
      model: s4_dplr
      shape: small,long,wide
      timer: graph
