batch_size: 2
seq_len: 64
d_model: 32
