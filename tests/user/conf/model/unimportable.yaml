_target_: no_such_module.build
methods: [a]
