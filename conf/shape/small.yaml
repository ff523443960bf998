batch_size: 4
seq_len: 512
d_model: 64
