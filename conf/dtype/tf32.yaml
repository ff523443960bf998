name: tf32
torch_dtype: float32
tf32: true
tolerance: 3.0e-3
