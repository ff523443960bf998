# @package _global_
# The published width's projections, remixed beside dense.
hydra:
  sweeper:
    params:
      model: dense_linear,remixed_linear
      model.in_ratio: 1,4
      model.out_ratio: 1,4
      batch_size: 16
      seq_len: 2048
      d_model: 768
