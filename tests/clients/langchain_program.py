"""An ordinary LangChain program. It prints what it got as JSON."""

import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    """Records the capital of a country."""

    city: Literal["Berlin", "Paris", "Rome"]


def converse(chat: ChatOpenAI) -> dict:
    question = HumanMessage("What is the capital of France?")
    whole = chat.invoke([question])
    called = chat.bind_tools([Capital], tool_choice="Capital").invoke([question])
    result = ToolMessage("Recorded.", tool_call_id=called.tool_calls[0]["id"])
    return {
        "whole": whole.text,
        "tokens": whole.usage_metadata["output_tokens"],
        "streamed": "".join(chunk.text for chunk in chat.stream([question])),
        "structured": chat.with_structured_output(Capital).invoke([question]).city,
        "call": called.tool_calls[0],
        "after_call": chat.bind_tools([Capital], tool_choice="none").invoke([question, called, result]).text,
    }


options = {"base_url": sys.argv[1], "model": sys.argv[2], "api_key": "unused", "temperature": 0, "max_tokens": 64}
print(json.dumps([converse(ChatOpenAI(use_responses_api=responses, **options)) for responses in (False, True)]))
