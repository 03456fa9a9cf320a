from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_common.errors import StartError
from tercet_common.spec import parse_spec

SCRAPS = [*"epdEPD,,,: 0129-\n\0²٣", "pd", "dpe", ":2", ":16", ":17", "999", "pd,"]


def read(spec, tensor_parallel):
    """Without regular expressions. None if it is no SPEC."""
    workers = []
    for entry in spec.lower().split(","):
        head, colon, ranks = entry.strip().partition(":")
        letters = head.lstrip("0123456789")
        count, roles = head.removesuffix(letters) or "1", "".join(role for role in "epd" if role in letters)
        ranks = ranks if colon else "1" if roles == "e" else str(tensor_parallel)
        known = count in map(str, range(1, 1000)) and ranks in map(str, range(1, 2 if roles == "e" else 17))
        if not (known and 0 < len(roles) == len(letters)):
            return None
        workers += [(roles, int(ranks))] * int(count)
    return workers if {"p", "d"} <= {role for roles, _ in workers for role in roles} else None


@settings(max_examples=1000, deadline=None, derandomize=True)
@given(st.sampled_from(["", "pd,"]), st.lists(st.sampled_from(SCRAPS), max_size=6).map("".join), st.integers(1, 2))
def test_a_spec_is_read_as_a_plain_reader_reads_it_or_refused(start, rest, tensor_parallel):
    try:
        workers = parse_spec(start + rest, tensor_parallel)
    except StartError as error:
        assert error.field == "workers" and read(start + rest, tensor_parallel) is None
    else:
        assert workers == read(start + rest, tensor_parallel) == parse_spec(",".join(map(str, workers)))
