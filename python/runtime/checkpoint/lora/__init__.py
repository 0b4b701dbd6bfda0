"""Reading LoRA adapters."""
