"""The decode role, which chooses every token."""
