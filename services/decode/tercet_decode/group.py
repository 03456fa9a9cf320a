"""A group: the rows that grow from one prompt."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tercet_decode.drafts import Drafter
from tercet_decode.penalties import Penalties
from tercet_decode.search import Search
from tercet_decode.states import States
from tercet_decode.tails import Tails
from tercet_proto import workers_pb2 as pb


class State(Enum):
    WAITING = auto()  # for pages
    FILLING = auto()  # prefill is computing the prompt, or it is on its way here
    JOINING = auto()  # its first token is chosen in the next selection
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Group:
    search: Search
    penalties: Penalties
    rank: tuple[int, float]  # lower goes first
    keys: list[bytes]
    pages: list[
        int
    ]  # the prompt's, its recurrent state's, and until it has joined one for the prompt's final hidden row
    slots: np.ndarray  # the prompt's
    tails: Tails
    drafter: Drafter | None = None
    states: States | None = None
    state: State = State.WAITING
    reads: int = 0  # transfers under way
    handoff: pb.Handoff | None = None
    position: int = 0  # the rotary position of the first output token
    hidden_rows: list[int] | None = None  # where the forward pass in flight has each row
    chosen_at: int | None = None  # its first row in the selection that the host has yet to commit
