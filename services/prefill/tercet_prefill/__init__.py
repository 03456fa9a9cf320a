"""The prefill role: prompts in, KV pages out."""
