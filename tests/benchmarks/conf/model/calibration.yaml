_target_: calibrate.build
methods: [elementwise, copy, product]
megabytes: 1
_sweeper_:
  ignores: [batch_size, seq_len, d_model]
