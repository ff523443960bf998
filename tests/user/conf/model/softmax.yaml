_target_: user_models.softmax
methods: [torch, mine]
scale: 0.5
