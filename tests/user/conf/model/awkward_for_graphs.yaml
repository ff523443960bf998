_target_: user_models.awkward_for_graphs
methods: [plain, item, device_sync, other_stream, closure]
