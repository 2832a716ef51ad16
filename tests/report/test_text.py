from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_circuitlens._record.record import by_claim, make_record
from pytest_circuitlens._report import naming, terminal
from pytest_circuitlens._report.latex import render_latex
from pytest_circuitlens._report.markdown import render_markdown
from pytest_circuitlens._report.page import render_page
from tests.report.made_up import CLAIM, entry, quantity, threshold

HOSTILE = "</script><b>$x$ | [a](b) `c` *d* _e_ \x1b[2J\u202e\n# f"


def test_table_has_a_row_a_threshold_and_the_models_own_score():
    assert terminal.table([entry(notes=["Few prompts."])]).splitlines() == [
        "Names (claims/test_names.py::test_it)",
        "small, 64 prompts, mean ablation, 2 heads, incremental engine",
        "  quantity      value  95% interval    threshold  control  verdict",
        "  faithfulness  0.900  [0.800, 1.000]  > 0.5        0.020  passed",
        "  full_score    3.000  [2.900, 3.100]",
        "  - Few prompts.",
    ]


def headings(*entries):
    return naming.headings(by_claim(entries))


def test_title_tells_one_files_claims_apart():
    cases = [entry(key=f"a.py::test_d01[idle-{name}]::output_variants") for name in ("one", "two")]
    assert headings(*cases) == ["Names (a.py::test_d01[idle])"]
    assert headings(*cases, entry(key="a.py::test_other::output_variants")) == ["Names (a.py)"]


@pytest.mark.parametrize(
    ("one", "other", "names"),
    [
        (["0.1"], ["0.1", "1.2@end"], ["names: 0.1", "names: 0.1, 1.2@end"]),
        ([], ["0.1"], ["names: the empty circuit", "names: 0.1"]),
        (
            ["0.0", "0.1", "0.2", "1.0"],
            ["0.0", "0.1", "0.2", "1.1"],
            ["names: 1.0, 0.0, 0.1, and 1 more", "names: 1.1, 0.0, 0.1, and 1 more"],
        ),
    ],
)
def test_two_claims_on_one_task_name_their_circuits(one, other, names):
    record = make_record(entry(claim={"title": None, "circuit": {"": own}}) for own in (one, other))
    for render in (terminal.summary, render_markdown, render_page, render_latex):
        assert all(name in render(record).replace("\\@", "@") for name in names)


def test_one_circuit_under_two_methods_has_two_headings():
    zeroed = entry(claim={"method": CLAIM["method"] | {"ablation": "zero"}})
    assert len(set(headings(entry(), zeroed))) == 2


@pytest.mark.parametrize("start", terminal.ROUTINE_NOTES)
def test_a_routine_note_is_one_that_a_metric_writes(start):
    assert any(start in path.read_text() for path in Path(terminal.__file__).parents[1].glob("_metrics/*.py"))
    record = make_record([entry(notes=[f"{start} of them.", "Few prompts."])])
    assert [start in terminal.summary(record, verbose=verbose) for verbose in (False, True)] == [False, True]
    assert "Few prompts." in terminal.summary(record)


def test_table_says_what_the_flags_changed():
    text = terminal.table([entry(claim={"stated_model": "gpt2", "overrides": ["seed"], "dropped": 3})])
    assert "stated for gpt2, run on small" in text
    assert "Flags override the claim's method: seed = 0." in text
    assert "3 rows" in text


def test_a_met_threshold_is_not_shown_as_missed():
    both = entry(
        verdict="failed",
        thresholds=[threshold("monotonicity", ">=", 0.8), threshold("selectivity", ">", 2, met=False)],
        quantities={"monotonicity": quantity(1.0, None), "selectivity": quantity(0.5)},
    )
    assert [row.verdict for row in terminal.text_rows([both])] == ["met", "failed"]


def test_failure_gives_the_figure_its_meaning_and_the_setting():
    missed = [threshold("output_variants", ">", 0.7, met=False)]
    failed = entry(-0.69, verdict="failed", thresholds=missed, explanation=["Alone, it does worse."])
    assert terminal.explain(failed).splitlines() == [
        "faithfulness = -0.690 [-0.790, -0.590], needs > 0.7; random circuits: 0.020",
        "  Alone, it does worse.",
        "  small, 64 prompts, mean ablation, 2 heads, incremental engine",
    ]


def test_value_that_just_misses_is_not_rounded_onto_its_threshold():
    missed = [threshold("output_variants", ">=", 0.7, met=False)]
    failed = entry(0.69996, verdict="failed", thresholds=missed)
    assert terminal.explain(failed).startswith("faithfulness = 0.69996 ")
    assert next(iter(terminal.text_rows([failed]))).value == "0.69996"


def test_users_text_cannot_steer_the_terminal():
    hostile = entry(claim={"title": HOSTILE, "model": HOSTILE}, reason=HOSTILE, explanation=[HOSTILE])
    for text in (terminal.summary(make_record([hostile])), terminal.explain(hostile)):
        assert r"\x1b[2J\u202e\n" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_users_text_is_text_in_markdown():
    hostile = entry(claim={"title": HOSTILE, "model": f"1. {HOSTILE}"}, notes=[f"- {HOSTILE}"])
    tokens = MarkdownIt("commonmark").enable("table").parse(render_markdown(make_record([hostile])))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert sum(terminal.printable(HOSTILE) in child.content for child in inline) == 4
    assert [token.type for token in tokens].count("td_open") == 14


def test_one_of_anything_is_singular():
    one = entry(claim={"prompts": 1, "size": 1, "kind": "heads and MLPs", "dropped": 1})
    assert "1 prompt, mean ablation, 1 head or MLP, " in terminal.table([one])
    assert "Dropped 1 row of" in terminal.table([one])


def test_a_table_of_probes_names_the_block_and_not_the_claims_ablation():
    probe, plain = (entry(metric=m, details={"block": "attn1"}) for m in ("circuit_probe", "residual_probe"))
    setting = naming.setting(probe.claim, [plain, probe])
    assert setting == "small, 64 prompts, neurons of attn1 zeroed, incremental engine"
    assert "residual stream after attn1" in terminal.table([plain])
    assert "mean ablation, 2 heads" in terminal.table([probe, entry()])


def test_uninformative_pass_names_its_own_reason():
    def said(control):
        doubted = entry(
            flags=["uninformative"],
            thresholds=[threshold("cohens_d", ">", 0.8, flags=["uninformative"])],
            quantities={"cohens_d": quantity(2.0, control=control)},
            details={"permutation_p": 0.125},
        )
        (remark,) = terminal.remarks([doubted])
        return remark

    assert "on cohens_d, random circuits meet the threshold too" in said(0.9)
    assert "permutation p = 0.125" in said(-0.3)
    assert "random circuits" not in said(-0.3)
