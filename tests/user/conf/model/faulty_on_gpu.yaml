_target_: user_models.faulty_on_gpu
methods: [before, oom, between, illegal, after]
