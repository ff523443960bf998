_target_: user_models.sleeper
methods: [nap]
_sweeper_:
  shape: {batch_size: 3}
