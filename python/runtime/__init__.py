"""Fast inference for large mixture-of-experts models on CPU servers."""
