"""Guesses at the next tokens, which one step then verifies together."""
