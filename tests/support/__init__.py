"""What the tests share: small models, pictures, the oracle and ways to run Tercet."""
