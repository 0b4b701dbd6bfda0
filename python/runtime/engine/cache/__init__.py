"""Who holds which page and state of the cache, and what stays there for later requests."""
