"""Holding a reply to a format or to a tool's schema."""
