_target_: examples.hugging_face.build
methods: [eager, sdpa]
model_type: llama
num_hidden_layers: 2
num_attention_heads: 4
intermediate_size: 256
vocab_size: 1024
