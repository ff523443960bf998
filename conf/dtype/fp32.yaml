name: fp32
torch_dtype: float32
tf32: false
tolerance: 1.0e-4
