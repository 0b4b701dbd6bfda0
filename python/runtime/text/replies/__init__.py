"""A stream of tokens as reasoning, answer text and tool calls."""
