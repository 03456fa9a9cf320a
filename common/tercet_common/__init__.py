"""What every process needs, without torch."""
