"""Model families, composed from shared blocks."""
