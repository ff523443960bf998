name: fp16
torch_dtype: float16
tf32: false
tolerance: 3.0e-3
