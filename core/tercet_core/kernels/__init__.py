"""Device operations."""
