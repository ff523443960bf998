_target_: user_models.troubled
methods: [good, wrong, bad_gradient, raises, skips, segfault, exits, hard_exit, oom, hang, last]
pid_file: null
_sweeper_:
  shape: {batch_size: 2, seq_len: 8, d_model: 4}
