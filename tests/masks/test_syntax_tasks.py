from collections import Counter

import pytest

from pytest_circuitlens import ClaimError, tasks
from pytest_circuitlens._prompts.task import definition_of

BUILDERS = {
    "agreement": (tasks.agreement, " is", " are"),
    "himself": (tasks.reflexives, " himself", " themselves"),
    "herself": (lambda **sizes: tasks.reflexives(pronoun="herself", **sizes), " herself", " themselves"),
}


def rows_of(task):
    return [row.fields for row in definition_of(task).rows]


@pytest.mark.parametrize(("build", "singular", "plural"), BUILDERS.values(), ids=BUILDERS)
def test_prompts_are_distinct_balanced_and_answered_by_the_subjects_number(build, singular, plural):
    task = build()
    rows = rows_of(task)
    assert not task.bos
    assert len({row["clean"] for row in rows}) == 3000
    kinds = Counter((row.get("split"), row["group"], row["label"], row["distractor"]) for row in rows)
    clauses = 1 / 2 if singular == " is" else 10 / 11
    assert len(kinds) == 16
    for (split, group, *_), count in kinds.items():
        share = clauses if group == "relative clause" else 1 - clauses
        assert abs(count - share * (1000 if split else 2000) / 4) < 1
    for row in rows:
        subject = row["clean"][row["positions"]["subject"] :].split()[0]
        expected = ("plural", plural, singular) if subject.endswith("s") else ("singular", singular, plural)
        assert (row["label"], row["answer"], row["wrong"]) == expected


def test_a_relative_clauses_verb_agrees_with_its_own_noun():
    clauses = [row for row in rows_of(tasks.agreement(n=80, held_out=0)) if row["group"] == "relative clause"]
    assert len(clauses) == 40
    for row in clauses:
        noun, verb = row["clean"].split()[-2:]
        assert noun.endswith("s") == (row["distractor"] == "plural") != verb.endswith("s")


def test_the_seed_alone_decides_the_held_out_prompts():
    def held_out(**settings):
        return [row for row in rows_of(tasks.agreement(held_out=16, **settings)) if row.get("split")]

    assert held_out(n=8) == held_out(n=80) != held_out(n=8, seed=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"n": 0}, "n is 0"), ({"n": 43500}, "44,000 distinct prompts"), ({"pronoun": "itself"}, "no pronoun")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ClaimError, match=message):
        tasks.reflexives(**settings)
