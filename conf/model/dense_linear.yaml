_target_: sweeper.models.remixed.workload.dense_linear
methods: [torch]
in_ratio: 1  # input features, as a multiple of d_model
out_ratio: 1
_sweeper_:
  validate: sweeper.models.remixed.workload.validate_linear
