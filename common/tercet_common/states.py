"""How many recurrent states a request holds while it decodes. The router and decode both count by this."""


def states_held(rows: int, beams: bool) -> int:
    """A lone row goes on in its prompt's state, and choices each start one of their own from that. Beams read their
    parents' states while they write their own, so they take turns between two sets."""
    return 2 * rows if beams else rows + (rows > 1)
