_target_: calibrate.build
methods: [elementwise, copy, product]
