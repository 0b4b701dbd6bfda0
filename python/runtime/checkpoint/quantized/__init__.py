"""The quantized matrices of safetensors folders."""
