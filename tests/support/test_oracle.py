"""The oracle lets a near tie pass, and nothing wider."""

import pytest

from tests.support.oracle import TIE, oracle
from tests.support.requests import request


def rivals(gap, width):
    """A processor under which the first token is one of `width + 1`, and the last two of those are `gap` apart."""

    def processor(histories, scores):
        if histories.shape[1] == 3:
            scores = scores.new_full(scores.shape, -500)
            for token in range(width):
                scores[:, token] = -1 - token / 100
            scores[:, width] = scores[:, width - 1] - gap
        return scores

    return [processor]


@pytest.mark.parametrize("width", [1, 2])
def test_a_swap_passes_only_if_the_scores_were_within_the_tie(width):
    llama, asked = oracle("llama"), request([5, 6, 7], width=width, max_tokens=1)
    swapped = llama.generate(asked, rivals(-TIE / 4, width))
    assert swapped[-1].tokens == [width]
    llama.check(asked, swapped, rivals(TIE / 2, width))
    with pytest.raises(AssertionError, match="No near tie explains"):
        llama.check(asked, swapped, rivals(TIE * 1.5, width))


def test_what_follows_a_near_tie_is_still_checked():
    llama, asked = oracle("llama"), request([5, 6, 7], max_tokens=6, stops={"ignore_eos": True})
    [swapped] = llama.generate(asked, rivals(-TIE / 4, 1))
    llama.check(asked, [swapped], rivals(TIE / 2, 1))
    swapped.tokens[-1] += 1
    with pytest.raises(AssertionError, match="No near tie explains"):
        llama.check(asked, [swapped], rivals(TIE / 2, 1))


def test_beams_out_of_order_or_with_a_wrong_score_fail():
    llama, asked = oracle("llama"), request("Hello", width=3)
    beams = llama.generate(asked)
    with pytest.raises(AssertionError, match="Out of order"):
        llama.check(asked, beams[::-1])
    with pytest.raises(AssertionError, match="Wrong scores"):
        llama.check(asked, [beam._replace(score=beam.score + 10 * TIE) for beam in beams])
