"""The HTTP server. Each API is an adapter between its own JSON and one `Task` and `Reply`."""
