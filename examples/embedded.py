"""Start a cluster from Python. It stops when the block ends."""

import tercet

with tercet.serve("HuggingFaceTB/SmolLM2-135M-Instruct") as client:
    print(client.chat("What is the capital of France?", max_tokens=16))
