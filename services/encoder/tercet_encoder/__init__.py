"""The encoder role: images in, embeddings out."""
