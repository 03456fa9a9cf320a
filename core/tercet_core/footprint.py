"""What prefill and decode must agree on about a prompt. No tensors."""

import numpy as np

from tercet_core.pages import pages_for, prefix_keys
from tercet_proto import workers_pb2 as pb


class Footprint:
    """A prompt's pages, in the order of their hand-off: its keys and values, its recurrent state if the model has one,
    and last a page for its final hidden row."""

    def __init__(self, prompt: pb.Prompt, state_pages: int) -> None:
        self.tokens = np.array(prompt.tokens, np.int32)
        self.keys = prefix_keys(prompt, self.tokens)
        first_state = pages_for(len(self.tokens))
        self.state = slice(first_state, first_state + state_pages)
        self.size = self.state.stop + 1


def rank_of(prompt: pb.Prompt) -> tuple[int, float]:
    """Lower is served first, and preempted last."""
    return prompt.priority, prompt.arrival
