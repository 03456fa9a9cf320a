"""GenerateRequests from few words."""

import json

from tercet_proto import inference_pb2 as api


def request(*content, max_tokens=12, width=None, image_options=None, **fields):
    """A list of token ids is a raw prompt; strings, image files (bytes) and Parts are the parts of one user message.

    `width` asks for a beam search that returns all its beams, unless `n` says otherwise. `fields` are
    GenerateRequest's own, with dicts for messages: `penalties={"repetition": 1.3}`.
    """
    if content and isinstance(content[0], list):
        fields["prompt_tokens"] = api.TokenIds(ids=content[0])
    elif content:
        parts = [
            {"text": p} if isinstance(p, str) else {"image": {"data": p}} if isinstance(p, bytes) else p
            for p in content
        ]
        options = json.dumps(image_options) if image_options else ""
        fields["chat"] = api.Chat(messages=[api.Message(role="user", content=parts)], image_options_json=options)
    if width:
        fields = {"n": width} | fields | {"beams": {"width": width} | fields.get("beams", {})}
    return api.GenerateRequest(max_tokens=max_tokens, **fields)
