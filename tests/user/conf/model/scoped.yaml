_target_: user_models.scoped
methods: [mine]
