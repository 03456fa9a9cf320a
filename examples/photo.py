"""Ask about a photo with the OpenAI client: four beams, held to a schema."""

import base64
import os
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Sighting(BaseModel):
    animal: Literal["bird", "cat", "dog", "horse"]
    indoors: bool


client = OpenAI(
    base_url=os.getenv("TERCET_URL", "http://127.0.0.1:8000") + "/v1", api_key=os.getenv("TERCET_API_KEY", "none")
)
photo = base64.b64encode(Path(__file__).with_name("cat.jpg").read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{photo}", "detail": "low"}},
    {"type": "text", "text": "Which animal is this, and is it indoors?"},
]
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    response_format=Sighting,
    extra_body={"use_beam_search": True, "best_of": 4},
)
print(reply.choices[0].message.parsed)
