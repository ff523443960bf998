name: bf16
torch_dtype: bfloat16
tf32: false
tolerance: 1.0e-2
