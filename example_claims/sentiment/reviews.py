"""Short reviews whose verdict the model completes. Parts are fitted on one set, and judged on another.

The ending is one after which the full model gets every fitting prompt right. After "All in all, the book was", GPT-2
says " good" of nearly any review, so there is no behaviour to explain.
"""

import itertools

from pytest_circuitlens import Task

THINGS = ["book", "meal", "hotel", "album"]
FITTING_FRAMES = ["I found the {} ", "Everyone agreed that the {} was "]
JUDGING_FRAMES = ["We thought the {} was ", "The critics called the {} "]
FITTING_WORDS = [("great", "awful"), ("superb", "dreadful"), ("lovely", "horrible"), ("perfect", "useless")]
JUDGING_WORDS = [
    ("wonderful", "terrible"),
    ("brilliant", "boring"),
    ("amazing", "lousy"),
    ("delightful", "poor"),
]


def rows(frames, words, step=2):
    for frame, (number, pair), label in itertools.product(frames, enumerate(words), (1, 0)):
        for thing in THINGS[number % step :: step]:
            own, other = pair if label else pair[::-1]
            start, end = frame.format(thing), ". In short, it is"
            yield {
                "clean": start + own + end,
                "corrupt": start + other + end,
                "answer": " good" if label else " bad",
                "wrong": " bad" if label else " good",
                "label": label,
                "group": frame,
                "positions": {"word": len(start)},
            }


FITTING = Task(rows(FITTING_FRAMES, FITTING_WORDS), name="reviews for fitting")
JUDGING = Task(rows(JUDGING_FRAMES, JUDGING_WORDS), name="reviews")
# Negative reviews, scored by the answer that steering should turn them to.
TO_STEER = Task(
    [
        row | {"answer": " good", "wrong": " bad"}
        for row in rows(JUDGING_FRAMES, JUDGING_WORDS, step=1)
        if not row["label"]
    ],
    name="negative reviews",
)
