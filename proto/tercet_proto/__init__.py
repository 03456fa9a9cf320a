"""The public and the internal gRPC API. `make proto` writes the stubs."""
