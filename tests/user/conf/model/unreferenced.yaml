_target_: user_models.unreferenced
methods: [first, same, differs]
