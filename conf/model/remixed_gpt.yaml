_target_: sweeper.models.remixed.workload.remixed_gpt
methods: [materialized, all_templates, triton]
checkpoint_dir: null  # a checkpoint fixes d_model and the sizes below
step: null  # the highest
n_layer: 2
n_head: 2
vocab_size: 512
window_pattern: SSSL
templates: 8
chunk_size: 64
_sweeper_:
  validate: sweeper.models.remixed.workload.validate_gpt
  shape: {batch_size: 2, seq_len: null}  # the checkpoint's length, or 512
  # Rounding adds up over the layers: twelve remixed ones reach 2.4e-2 in bf16 and 3e-3 in fp16.
  tolerance: {bf16: 4.0e-2, fp16: 6.0e-3, tf32: 6.0e-3}
