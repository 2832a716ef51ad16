"""A row and its mirror image are one unit: in intervals, in early stopping and in every split."""

import numpy as np
import pytest
from scipy import stats

from pytest_circuitlens import Claim, Inconclusive, Task, discovery
from pytest_circuitlens._discovery.choosing import halves
from pytest_circuitlens._masks.examples import _third
from pytest_circuitlens._prompts.mirrors import units_of_prompts
from pytest_circuitlens._study.looks import looks_of
from pytest_circuitlens._study.overlap import repeats_removed
from tests import planted_direction as planted

ROWS = planted.rows(0, pairs=40)


def prompts_of(rows=ROWS):
    return Claim(planted.model(), Task(rows), []).prompts


def is_closed(prompts):
    """Whether each prompt's mirror image is there too."""
    return {prompt.clean_ids for prompt in prompts} == {prompt.corrupt_ids for prompt in prompts}


def test_an_interval_resamples_pairs():
    """A bias towards one answer cancels in each pair, so it should not widen the interval."""

    def biased(logits, prompts):
        signs = logits.new_tensor([1 if prompt.fields["label"] else -1 for prompt in prompts])
        return signs * (logits[:, planted.GOOD] - logits[:, planted.BAD] + 3)

    claim = Claim(planted.model(), Task(ROWS, score=biased), planted.TRUE)
    scores = planted.own_scores(ROWS) + np.tile([3, -3], 40)
    by_pair, by_row = (
        stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
        for values in (scores.reshape(-1, 2).mean(1), scores)
    )
    found = claim.measure("full_score")["full_score"]
    assert (found.low, found.high) == pytest.approx(by_pair, abs=0.03)
    assert by_row.high - by_row.low > 3 * (found.high - found.low)


def test_the_least_number_of_prompts_still_counts_rows():
    assert Claim(planted.model(), Task(ROWS[:8]), planted.TRUE).judge("recovery < 0.5")


@pytest.mark.parametrize("seed", range(5))
def test_no_split_parts_a_pair(seed):
    prompts, rng = prompts_of(), np.random.default_rng(seed)
    first, second = halves(prompts, rng)
    assert (len(first), len(second), is_closed(first)) == (40, 40, True)
    looks = looks_of(prompts, rng)
    assert len(looks) > 1
    assert all(is_closed([prompts[row] for row in look]) for look in looks)
    third = [prompt for prompt, _ in _third([(one, str(one.fields["label"])) for one in prompts], seed)]
    assert (len(third), is_closed(third)) == (26, True)


def test_the_halves_of_the_generalization_gap_keep_pairs_together():
    """With the positive rows first, halves by row would be each other's mirror images."""
    claim = Claim(planted.model(), Task(ROWS[::2] + ROWS[1::2]), planted.TRUE, controls=0)
    assert claim.judge("generalization_gap < 0.2")


def test_a_ranking_is_in_sample_on_the_mirror_images_of_its_rows():
    best = discovery.rank(planted.model(), Task(ROWS[:40:2]), steps=1).top(1)
    mirrored, new = (
        Claim(planted.model(), Task(rows), best).judge("knockout")[0] for rows in (ROWS[1:40:2], ROWS[41::2])
    )
    assert (mirrored.flags, new.flags) == (("in_sample",), ())


def test_the_mirror_image_of_a_judged_row_is_not_held_out():
    prompts = prompts_of()
    assert repeats_removed(prompts[:6], [prompts[0]]) == prompts[2:6]


def test_a_table_of_all_pairs_is_not_one_unit():
    words = range(planted.FIRST_WORD, planted.FIRST_WORD + 8)
    rows = [
        ROWS[0] | {"clean": [4, a, 6, 3], "corrupt": [4, b, 6, 3]} for a in words for b in words if a != b
    ]
    assert len(set(units_of_prompts(prompts_of(rows)))) == 4


def test_five_pairs_are_too_few_to_halve_and_the_error_says_why():
    with pytest.raises(Inconclusive, match="one half of the 10 distinct prompts has only 4"):
        halves(prompts_of(ROWS[:10]), np.random.default_rng(0))
