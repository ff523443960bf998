_target_: examples.rms_norm.build
methods: [torch, triton]
