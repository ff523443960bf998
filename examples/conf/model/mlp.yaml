_target_: examples.mlp.build
methods: [torch]
ratio: 4
