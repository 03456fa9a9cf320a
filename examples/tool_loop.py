"""Let the model call a function, then stream its answer."""

import os
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

DEGREES = {"Lima": 22, "Oslo": -3}


class Weather(BaseModel):
    """Look up the temperature in a city."""

    city: Literal["Lima", "Oslo"]


client = OpenAI(
    base_url=os.getenv("TERCET_URL", "http://127.0.0.1:8000") + "/v1", api_key=os.getenv("TERCET_API_KEY", "none")
)
shared = {"model": client.models.list().data[0].id, "tools": [pydantic_function_tool(Weather)], "temperature": 0}
messages = [{"role": "user", "content": "How cold is it in Oslo?"}]

reply = client.chat.completions.parse(messages=messages, tool_choice="required", parallel_tool_calls=False, **shared)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    city = call.function.parsed_arguments.city
    print(f"Weather(city={city})")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{DEGREES[city]} degrees"})

for chunk in client.chat.completions.create(
    messages=messages, tool_choice="none", max_tokens=24, stream=True, **shared
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
