batch_size: 16
seq_len: 4096
d_model: 256
