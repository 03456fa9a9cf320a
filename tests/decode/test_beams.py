import numpy as np

from tercet_decode.beams import Beams
from tercet_proto import workers_pb2 as pb

SO_FAR = [
    pb.Tokens(tokens=[1, 2, 3], score=-1),
    pb.Tokens(tokens=[1, 4, 5], score=-2),
    pb.Tokens(tokens=[1, 4, 0], score=-3, finish_reason="STOP"),
    pb.Tokens(tokens=[1, 0], score=-4, finish_reason="STOP"),
]


def taking_over(delivered):
    job = pb.Job(prompt={"tokens": [9]}, beams={"width": 2}, max_tokens=9, so_far=SO_FAR, forced=[{"ids": delivered}])
    beams = Beams(1, job, [], None)
    while beams.needs_host():
        beams.commit(None, [])
    return beams


def test_a_search_takes_over_only_the_beams_that_fit_what_was_delivered():
    assert taking_over([1]).so_far() == SO_FAR
    assert taking_over([1, 4]).so_far() == SO_FAR[1:3]
    assert taking_over([1, 4, 5, 6]).so_far() == SO_FAR[1:2]


def test_a_search_starts_anew_if_no_live_beam_fits():
    beams = taking_over([7])
    assert (beams.output.length, beams.scores.tolist(), beams.forced()) == (0, [0, -np.inf], [(0, 7)])
