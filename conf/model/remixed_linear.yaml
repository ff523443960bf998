_target_: sweeper.models.remixed.workload.remixed_linear
methods: [materialized, all_templates, triton]
in_ratio: 1  # input features, as a multiple of d_model
out_ratio: 1
templates: 8
chunk_size: 64
gate_rank: 16
context: true
_sweeper_:
  validate: sweeper.models.remixed.workload.validate_linear
