batch_size: 32
seq_len: 8192
d_model: 64
