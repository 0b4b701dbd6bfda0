"""For each API: a body that makes a `Task`, and a writer that puts a `Reply` in its shape."""
