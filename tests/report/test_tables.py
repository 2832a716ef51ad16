"""CSV, LaTeX, DataFrames, and one table and plot across models."""

import csv
import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pytest_circuitlens import ClaimError, q
from pytest_circuitlens.__main__ import main
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._record.serialising import to_json
from pytest_circuitlens._report import across
from pytest_circuitlens._report.charts.models import across_models
from pytest_circuitlens._report.latex import escaped, render_latex
from pytest_circuitlens._report.markdown import render_markdown
from pytest_circuitlens._report.page import render_page
from pytest_circuitlens._report.tables import render_csv
from tests.report.drawn import HOSTILE
from tests.report.made_up import blank_entry, entry, quantity, threshold

MISSED = {"verdict": "failed", "thresholds": [threshold("output_variants", ">", 0.5, met=False)]}
# Not in the order of their names.
CHECKPOINTS = [
    entry(claim={"model": "run/step_900"}, verdict="inconclusive", quantities={"full_score": quantity(0.0)}),
    entry(-0.25, full=1.0, claim={"model": "run/step_1000"}, **MISSED),
    entry(0.75, claim={"model": "run/step_20000"}),
]


def read_csv(*entries):
    return list(csv.DictReader(io.StringIO(render_csv(make_record(entries)))))


def test_csv_has_each_figure_in_full():
    tested, score = read_csv(entry(-0.123456789, spread=0.5, **MISSED))
    assert {name: cell for name, cell in tested.items() if cell} == {
        **{"claim": "Names", "test": "claims/test_names.py::test_it", "task": "names", "model": "small"},
        **{"metric": "output_variants", "quantity": "output_variants", "threshold": "> 0.5"},
        **{"value": "-0.123456789", "low": "-0.623456789", "high": "0.376543211", "control": "0.02"},
        **{"verdict": "failed", "ablation": "mean", "prompts": "64", "prompts_hash": "abc"},
    }
    assert (score["quantity"], score["value"], score["verdict"]) == ("full_score", "3.0", "")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", '=HYPERLINK("a","b")', "-1"])
def test_text_like_a_formula_stays_text(text):
    names = {"title": text, "task": text, "model": text}
    row = read_csv(entry(claim=names))[0]
    assert row["claim"] == row["task"] == row["model"] == f"'{text}"
    header = read_csv(entry(claim=names), entry(claim=names | {"model": "other"}))[0]
    assert {f"'{text}", f"'{text} low"} < set(header)


def test_a_line_break_or_tab_starts_no_cell():
    assert read_csv(entry(claim={"title": "\t=1\r\n=2"}))[0]["claim"] == r"\t=1\r\n=2"


def test_each_checkpoint_has_a_column_in_the_order_given():
    tested, score = read_csv(*CHECKPOINTS)
    assert list(tested.items())[7:10] == [
        ("run/step_900", ""),
        ("run/step_1000", "-0.25"),
        ("run/step_20000", "0.75"),
    ]
    assert [v for name, v in tested.items() if name.endswith("verdict")] == [
        "inconclusive",
        "failed",
        "passed",
    ]
    assert (tested["run/step_20000 low"], score["run/step_1000"]) == ("0.65", "1.0")
    record = make_record(CHECKPOINTS)
    assert list(across.summaries(record)) == [
        "Names (claims/test_names.py::test_it), across 3 models\n"
        "  quantity      threshold  step_900          step_1000      step_20000\n"
        "  faithfulness  > 0.5      n/a inconclusive  -0.250 failed  0.750\n"
        "  full_score               0.000             1.000          3.000"
    ]
    assert "| n/a inconclusive | -0.250 failed | 0.750 |" in render_markdown(record)
    assert "<td>n/a inconclusive</td><td>-0.250 failed</td><td>0.750</td>" in render_page(record)
    latex = render_latex(record)
    assert latex.count(r"\begin{tabular}") == 1
    assert r"Quantity & step\_900 & step\_1000 & step\_20000 \\" in latex
    assert r"n/a\textsuperscript{a} & $-0.250$\textsuperscript{b} & $0.750$ \\" in latex
    assert r"\textsuperscript{a}Inconclusive. \textsuperscript{b}Failed." in latex


def test_the_plot_shows_each_value_interval_and_miss():
    (table,) = across.compared(make_record(CHECKPOINTS))
    tested, score = across_models(table).axes
    assert [label.get_text() for label in tested.get_xticklabels()] == ["step_900", "step_1000", "step_20000"]
    _, values, missed, bound = tested.lines
    np.testing.assert_array_equal(values.get_ydata(), [np.nan, -0.25, 0.75])
    np.testing.assert_allclose(tested.collections[0].get_segments()[2], [[2, 0.65], [2, 0.85]])
    assert (list(missed.get_xdata()), bound.get_ydata()[0]) == ([0, 1], 0.5)
    assert [text.get_text() for text in tested.texts] == ["inconclusive"]
    assert list(score.lines[1].get_ydata()) == [0, 1, 3]


def test_the_plot_is_saved_with_the_others_and_can_be_saved_again(tmp_path):
    (tmp_path / "r.json").write_text(to_json(make_record([CHECKPOINTS[2], entry()])))
    for _ in range(2):
        assert main(["report", str(tmp_path / "r.json"), "--svg", str(tmp_path)]) == 0
    assert "run/step_20000" in (tmp_path / "across-1-names.svg").read_text()


@pytest.mark.parametrize(
    "other",
    [
        {"circuit": {"": ["0.0"]}},
        {"method": {"ablation": "zero", "controls": 10, "seed": 0}},
        {"task": "years"},
        {"prompts": 16},
        {"model": "small"},
    ],
    ids=["circuit", "ablation", "task", "prompts", "one model twice"],
)
def test_different_claims_are_not_set_side_by_side(other):
    entries = [entry(0.6), entry(0.7, claim={"model": "large"} | other)]
    assert not across.compared(make_record(entries))
    assert [row["value"] for row in read_csv(*entries) if row["threshold"]] == ["0.6", "0.7"]


def test_revisions_are_told_apart_and_other_prompts_are_noted():
    record = make_record([entry(claim={"revision": r * 40, "prompts_hash": r}) for r in "ba"])
    assert list(across.compared(record)[0].models) == ["small@bbbbbbbb", "small@aaaaaaaa"]
    for text in (render_latex(record), render_markdown(record), *across.summaries(record)):
        assert across.OTHER_PROMPTS in text


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("a_b 5% R&D #1 $x$", r"a\_b 5\% R\&D \#1 \$x\$"),
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("^^5c ~", r"\textasciicircum{}\textasciicircum{}5c \textasciitilde{}"),
        ("[a] --b <", r"{[}a{]} -{}-b \textless{}"),
        ("Zoe\u0308 α→ 猫", r"Zo\"{e} $\alpha$$\rightarrow$ {[}U+732B{]}"),
        ("a\n\nb", r"a\textbackslash{}n\textbackslash{}nb"),
    ],
)
def test_latex_prints_text_as_itself(text, latex):
    assert escaped(text) == latex


def awkward_record():
    title = "name_movers: 95% of Q&A"
    marks = "".join(map(chr, [*range(32, 127), *range(160, 384), *range(0x391, 0x3CA), 0x2192, 0x2264]))
    titles = [title, HOSTILE, marks[:200], marks[200:]]
    one = [entry(1e-5, claim={"title": text}) for text in titles]
    several = [entry(claim={"title": title, "task": "many", "model": f"[{n}]_%&"}) for n in range(6)]
    return make_record([*one, *several, blank_entry(verdict="error", reason="no\n\\stop")])


def test_no_special_character_is_left_bare_in_latex():
    lines = render_latex(awkward_record()).splitlines()
    assert lines[5].startswith(r"\caption{name\_movers: 95\% of Q\&A (claims/test\_names.py")
    assert lines[-1].startswith("% Not measured")
    for line in (line for line in lines if not line.startswith("% ")):
        bare = re.sub(r"\$[^$]*\$", "", re.sub(r"\\.", "", line))
        assert not set(bare) & set("_%#$^" if line.endswith(r"\\") else "_%#$^&"), line
        assert bare.count("{") == bare.count("}"), line
        assert bare.count("&") in (0, 1, 5), line


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_the_latex_compiles(tmp_path):
    (tmp_path / "table.tex").write_text(render_latex(awkward_record()), encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()


def test_a_measurement_as_a_frame(planted_claim):
    measured = planted_claim.measure("effect_size")
    frame = measured.to_frame().set_index("quantity")
    assert set(frame.index) == set(measured)
    for name, found in measured.items():
        expected = np.array([found.value, found.low, found.high, found.control], dtype=float)
        np.testing.assert_array_equal(
            frame.loc[name, ["value", "low", "high", "control"]].astype(float), expected
        )


def test_verdicts_as_a_frame(planted_claim):
    verdicts = planted_claim.judge(q.faithfulness > 0.5, q.faithfulness > 5, "calibration")
    frame = verdicts.to_frame()
    tested = frame[frame.quantity == "output_variants"]
    assert list(zip(tested.threshold, tested.verdict, strict=True)) == [
        ("> 0.5", "passed"),
        ("> 5", "failed"),
    ]
    assert list(tested.value) == [planted_claim.measure("output_variants")["faithfulness"].value] * 2
    assert "calibration" in set(frame.metric)
    assert list(frame.quantity).count("full_score") == 1
    assert verdicts[0].to_frame().verdict[0] == verdicts[0].outcome


def test_without_pandas_the_error_names_the_extra(planted_claim, monkeypatch):
    measured = planted_claim.measure("output_variants")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ClaimError, match=r"to_frame\(\) needs pandas .* extra \[tables\]"):
        measured.to_frame()
