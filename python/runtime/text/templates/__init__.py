"""A conversation as a prompt, through the model's chat template."""
