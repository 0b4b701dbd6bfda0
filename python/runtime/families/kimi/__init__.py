"""The Kimi families that are not DeepSeek's."""
