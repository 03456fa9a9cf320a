"""The encoder role: images and videos in, embeddings out."""
