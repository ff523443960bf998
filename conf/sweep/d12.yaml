# @package _global_
# The published GPT, dense beside remixed. Needs about 35 GB.
hydra:
  sweeper:
    params:
      model: dense_gpt,remixed_gpt
      model.n_layer: 12
      model.n_head: 6
      model.vocab_size: 32768
      batch_size: 64
      seq_len: 2048
      d_model: 768
      phase: forward
      timer: wall
