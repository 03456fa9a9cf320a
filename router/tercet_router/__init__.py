"""The public gRPC service: admission, prompts, placement and recovery."""
