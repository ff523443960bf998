# @package _global_
hydra:
  sweeper:
    params:
      model: s4_dplr
      shape: small,long,wide
      timer: graph
