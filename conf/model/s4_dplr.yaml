_target_: sweeper.models.s4_dplr.workload.build
methods: [direct, transfer, chunked, triton]
hidden_dim: 256
rank: 1
ternary: true
inference: false  # true keeps the operators derived from the parameters between calls
_sweeper_:
  extra_methods: [recurrent, forward]
  validate: sweeper.models.s4_dplr.layer.validate
