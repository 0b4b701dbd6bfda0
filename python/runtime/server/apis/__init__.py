"""For each API: a body that makes tasks, and a writer that puts their replies in its shape."""
