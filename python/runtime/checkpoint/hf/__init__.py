"""Reading Hugging Face folders, as the GGUF that each would convert to."""
