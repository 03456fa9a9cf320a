"""The Python client, over gRPC: a photo, beams, a stream and a batch."""

import os
from pathlib import Path

import tercet

photo = Path(__file__).with_name("cat.jpg")

with tercet.Client(os.getenv("TERCET_ADDRESS", "127.0.0.1:50051")) as client:
    for choice in client.chat("What is this?", images=photo, detail="low", beams=4, n=2, max_tokens=12).choices:
        print(f"{choice.score:.2f} {choice.text}")

    for piece in client.chat_stream("Name a colour.", temperature=0.7, max_tokens=12):
        print(piece.text, end="", flush=True)
    print()

    questions = ["Is this a cat?", "Is this a train?"]
    replies = client.batch(questions, images=[photo, photo], detail="low", choices=[" Yes.", " No."])
    for question, reply in zip(questions, replies, strict=True):
        print(question + reply.text)
