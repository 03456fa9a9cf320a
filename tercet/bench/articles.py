"""Made-up news articles, a new one each time, for a model to summarise."""

import numpy as np

_WORDS_A_TOKEN = 0.85
_SLOTS = {
    "town": ("The harbour town", "The county seat", "A mining village", "The island's capital", "A river port"),
    "thing": ("bridge", "library", "railway station", "hospital", "market hall", "school", "sea wall", "theatre"),
    "harm": ("a flood", "a fire", "a winter storm", "a landslide", "years of neglect", "an earthquake"),
    "people": ("shopkeepers", "farmers", "parents", "commuters", "fishermen", "students", "pensioners"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday"),
    "number": ("three", "four", "six", "nine", "twelve", "fifteen", "eighteen"),
}
_OPENING = "{town} voted on {day} to rebuild its {thing}, which has been closed since it was damaged by {harm}."
_SENTENCES = (
    "The work is expected to cost {number} million pounds and to last until the autumn after next.",
    "Local {people}, who have campaigned for the repairs from the start, cheered when the result was read out.",
    "Engineers who inspected the {thing} in the spring found that its foundations were still sound.",
    "Opponents on the council argued that a new building on the edge of town would be cheaper to run.",
    "About half of the money will come from a national fund, and the rest from a loan over {number} years.",
    "The mayor told reporters that nobody had expected {harm} to do so much lasting damage.",
    "A petition to save the {thing} gathered more than {number} thousand signatures in its first month.",
    "Some {people} said that they had thought of moving away, and that several neighbours had already gone.",
    "The first plans were drawn up over a century ago, and copies of them were found in a church attic.",
    "Contractors have until the end of next month to bid, and firms from the region will be preferred.",
    "Roads near the site will be closed for {number} weeks, and buses will take a longer route meanwhile.",
    "Historians welcomed the decision, calling the {thing} one of the last of its kind in the country.",
    "An earlier attempt at repairs was abandoned when the company in charge of it went out of business.",
    "The treasurer warned that taxes may have to rise if the price of steel and timber keeps climbing.",
    "Volunteers have spent their weekends clearing rubble and numbering the stones that can be used again.",
    "The insurer has so far refused to pay, and the dispute is due to reach a court in {number} months.",
    "Drawings of the finished {thing} will be shown to the public at the town hall from next {day}.",
    "A survey of visitors found that many would come back more often once the work is done.",
    "Two councillors who own land nearby left the room and took no part in the vote.",
    "Neighbouring districts, which face the same risks, say that they will be watching the project closely.",
    "The builders have promised to take on {number} apprentices and to keep the site quiet at night.",
    "An independent inspector will report on progress and spending twice a year.",
)


def article(tokens: int, rng: np.random.Generator) -> str:
    """Of two thirds to four thirds of about this many tokens."""
    words, slots = tokens * _WORDS_A_TOKEN * rng.uniform(2 / 3, 4 / 3), {k: rng.choice(v) for k, v in _SLOTS.items()}
    text = _OPENING.format(**slots)
    while True:
        for sentence in rng.permutation(_SENTENCES):
            if len(text.split()) >= words:
                return text
            text += " " + sentence.format(**slots)
