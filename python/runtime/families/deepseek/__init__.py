"""DeepSeek's families."""
