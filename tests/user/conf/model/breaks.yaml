_target_: user_models.breaks
methods: [whole, broken]
