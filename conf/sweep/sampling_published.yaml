# @package _global_
# A 151,936-token head of width 4096.
hydra:
  sweeper:
    params:
      model: lm_head_sampling
      model.vocab_size: 151936
      d_model: 4096
      batch_size: 1,16,64,128,256
      phase: forward
