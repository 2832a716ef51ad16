"""Each plot shows the figures of its entry, whatever they and its text hold."""

import io
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pytest_circuitlens import ClaimError
from pytest_circuitlens._record.record import Estimate, make_record
from pytest_circuitlens._report import plots
from pytest_circuitlens._spec.catalogue import METRICS
from pytest_circuitlens.metrics import Bars, Curve, Heatmap, Scatter
from tests.report.drawn import DETAILS, HOSTILE, claim, edge_claim, entry

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def lines(figure):
    return {line.get_label(): line for line in figure.axes[0].lines}


def centres(squares):
    return [tuple(path.vertices[:4].mean(0).round(6)) for path in squares.get_paths()]


def nulled(data):
    """With every measured figure null."""
    if isinstance(data, dict):
        return {key: nulled(value) for key, value in data.items()}
    if isinstance(data, list):
        return [nulled(value) for value in data]
    return data if isinstance(data, str) else None


def test_real_measurements_hold_what_their_plots_need(planted_claim):
    for metric in DETAILS.keys() - {"circuit_probe"}:  # which needs a circuit of one block
        (made_up,) = plots.plots_of(entry(metric))
        assert planted_claim.measure(metric).plot().axes[0].get_title("left") == made_up.title
    squares, outlines = planted_claim.measure("effect_size").plot().axes[0].collections
    darkest = [centres(squares)[i] for i in np.argsort(squares.get_array())[-3:]]
    assert set(darkest) == set(centres(outlines)) == {(1, 0), (2, 1), (0, 2)}


def test_dose_response_has_the_circuit_its_controls_and_the_floor():
    drawn = lines(plots.figure(entry("dose_response")))
    assert_allclose(drawn["circuit"].get_xydata(), [(0, 1), (0.5, 0.4), (1, 0.1)])
    assert_allclose(drawn["random circuits (1)"].get_xydata()[:2], [(0, 1), (1, 0.9)])
    assert_allclose(drawn["empty circuit"].get_ydata(), 0.05)


def test_damage_map_puts_heads_in_their_cells_and_outlines_the_circuit():
    axes = plots.figure(entry("effect_size")).axes[0]
    squares, outlines = axes.collections
    assert dict(zip(centres(squares), squares.get_array(), strict=True))[0, 1] == -0.25  # head 0 of layer 1
    assert centres(outlines) == [(1, 0), (0, 1)]
    assert {text.get_text() for text in axes.texts} == {".60", "−.25"}  # the sign needs no colour


def test_damage_map_of_a_sample_marks_the_rest_and_is_scaled_by_the_heads():
    large = claim(shape={"layers": 80, "heads": 64}, circuit={"": ["70.3", "m0"]})
    figure = plots.figure(
        entry("effect_size", claim=large, details={"damage": {"70.3": 0.2, "9.9": -0.1, "m0": 5.0}})
    )
    assert figure.axes[0].collections[0].get_clim() == (-0.2, 0.2)
    assert_allclose(lines(figure)["negative"].get_xydata(), [(9, 9)])
    assert {"MLP", "not measured"} <= set(texts(figure._repr_svg_()))


def test_prompts_furthest_from_the_full_model_are_named():
    figure = plots.figure(entry("output_variants"))
    assert_allclose(figure.axes[0].lines[0].get_xydata(), [(1, 1), (2, 2.5), (3, -1)])
    assert figure.get_supxlabel() == "1: c\n2: b"


def test_many_prompts_make_a_small_file():
    full, only = np.random.default_rng(0).normal(size=(2, 20_000)).tolist()
    figure = plots.figure(entry("output_variants", details={"full_scores": full, "only_scores": only}))
    assert len(figure._repr_svg_()) < 400_000


@pytest.mark.parametrize(
    ("metric", "label", "points"),
    [
        ("calibration", "only the circuit", [(1, 0.5), (2, 0.8)]),
        ("calibration", "full model", [(1, 0.6), (2, 0.9)]),
        ("boundary_sweep", "circuit", [(1, 0.9), (0.5, 0.6)]),
        ("epistemic_gradient", "circuit", [(0, 0.3), (1, 0.9)]),
        ("epistemic_gradient", "chance", [(0, 0.25), (1, 0.25)]),
        ("circuit_probe", "with no mask", [(0.6, 0), (0.6, 1)]),
        ("ce_delta", "value", [(0.9, 0)]),
        ("ce_delta", "control", [(0.1, 0)]),
        ("ce_delta", "threshold", [(0.7, 0)]),
    ],
)
def test_lines_hold_the_entrys_figures(metric, label, points):
    assert_allclose(lines(plots.figure(entry(metric)))[label].get_xydata(), points)


def test_bars_hold_the_entrys_figures():
    axes = plots.figure(entry("robustness")).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    widths = [bar.get_width() for bar in axes.patches]
    assert dict(zip(names, widths, strict=True)) == DETAILS["robustness"]["faithfulness"]


@pytest.mark.parametrize("metric", [*DETAILS, "ce_delta"])
def test_null_figures_are_left_out(metric):
    measured = entry(metric)
    measured.details = nulled(measured.details)
    measured.quantities = dict.fromkeys(measured.quantities, Estimate(None))
    shown = texts(plots.figure(measured)._repr_svg_())
    assert shown
    assert not any("nan" in text or "None" in text for text in shown)


def drawn(plot):
    measured = entry("mine")
    measured.plots = [plot]
    return plots.figure(measured)


def test_a_stored_plot_needs_no_metric():
    assert "mine" not in METRICS
    figure = drawn(Curve([0, 1], {"a": [1, 2], "b": [3, None]}, levels={"chance": 0.5}))
    assert figure.axes[0].get_title("left") == "mine"
    assert_allclose(lines(figure)["b"].get_xydata(), [(0, 3), (1, np.nan)])
    assert_allclose(lines(figure)["chance"].get_ydata(), 0.5)


def test_a_heatmap_has_its_values_under_their_labels():
    axes = drawn(Heatmap([[1, None, -2], [0, 3, 4]], ["x", "y"], ["a", "b", "c"])).axes[0]
    (squares,) = axes.collections
    cells = dict(zip(centres(squares), squares.get_array(), strict=True))
    assert cells == {(0, 0): 1, (2, 0): -2, (0, 1): 0, (1, 1): 3, (2, 1): 4}
    assert [label.get_text() for label in (*axes.get_xticklabels(), *axes.get_yticklabels())] == list("abcxy")


def test_a_heatmap_skips_numbers_but_not_words():
    words = [f"w{n}" for n in range(20)]
    named, numbered = (drawn(Heatmap([[1] * 20], columns=columns)).axes[0] for columns in (words, []))
    assert [label.get_text() for label in named.get_xticklabels()] == words
    assert len(numbered.get_xticklabels()) == 10


def test_large_plots_stay_small():
    assert "score (the first 60 of 500)" in texts(
        drawn(Bars({f"b{n}": n for n in range(500)}, xlabel="score"))._repr_svg_()
    )
    assert (
        len(drawn(Heatmap(np.random.default_rng(0).normal(size=(120, 120)).tolist()))._repr_svg_()) < 600_000
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda text, **words: Curve([0], {text: [1]}, levels={text: 0}, ticks=[text], **words),
        lambda text, **words: Bars({text: 1}, levels={text: 0}, **words),
        lambda text, **words: Heatmap([[1]], [text], [text], text, **words),
        lambda text, **words: Scatter([0], [1], [text], **words),
    ],
    ids=["curve", "bars", "heatmap", "scatter"],
)
def test_a_stored_plots_text_stays_text(make, tmp_path):
    text, measured = "<b>$\\x$\x1b", entry("mine")
    measured.plots = [make(text, title=text, xlabel=text, ylabel=text, name="../../up")]
    (path,) = plots.save_plots(make_record([measured]), tmp_path)
    assert path == tmp_path / "1-copy-up.svg"
    assert texts(path.read_text(encoding="utf-8")).count("<b>$\\x$\\x1b") >= 3


def test_an_inconclusive_metric_gets_the_plain_plot():
    figure = plots.figure(entry("dose_response", details={}, quantities={}, claim=None))
    assert set(texts(figure._repr_svg_())) == {"dose_response", "Nothing was measured."}


@pytest.mark.parametrize("damage", [["0.1"], {"no head": 1}, {"0.1": "much"}])
def test_malformed_details_are_a_claim_error(damage):
    with pytest.raises(ClaimError, match="details of effect_size are malformed"):
        plots.figure(entry("effect_size", details={"damage": damage}))


@pytest.mark.parametrize("count", [2, 12, 5000])
def test_graph_runs_upwards_and_its_nodes_never_overlap(count):
    figure = plots.figure(entry("effect_size", claim=edge_claim(count), details={"damage": {"embed->m0": 1}}))
    figure.draw_without_rendering()
    graph = figure.axes[0]
    boxes = [node.get_bbox_patch().get_window_extent() for node in graph.texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert {"embed", "m0", "logits"} <= {node.get_text() for node in graph.texts}
    edges = graph.collections[0].get_paths()
    assert all(edge.vertices[0, 1] < edge.vertices[-1, 1] for edge in edges)
    assert graph.get_title("right") == ("the first 60 of 5,000 edges" if count == 5000 else "")
    assert len(edges) == min(count, 60)


def test_edges_that_the_graph_leaves_out_are_counted(tmp_path):
    plots.save_plots(make_record([entry("ce_delta", claim=edge_claim(500))]), tmp_path)
    shown = texts((tmp_path / "1-copy-edges-by-layer.svg").read_text(encoding="utf-8"))
    in_cells = shown[shown.index("sender's layer") + 1 : shown.index("Edges between layers")]
    assert sum(map(int, in_cells)) == 500


def test_hostile_text_is_drawn_as_text():
    prompts = DETAILS["output_variants"] | {"prompts": ["a", "</script>$x$\x1b[0m\ud800猫", HOSTILE]}
    shown = texts(plots.figure(entry("output_variants", details=prompts))._repr_svg_())
    assert "2: </script>$x$\\x1b[0m\\ud800猫" in shown


def test_a_label_is_no_formula_when_the_user_saves_the_figure():
    labels = {"accuracy_by_label": {"$\\frac$": 1, "$x$": 0.5}}
    figure = plots.figure(entry("circuit_probe", details=labels, options={"variable": "$\\sqrt$"}))
    saved = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(saved, format="svg")
    assert {"$\\frac$", "$x$", "Circuit probe accuracy: $\\sqrt$"} <= set(texts(saved.getvalue()))


def test_the_users_style_neither_changes_a_plot_nor_is_changed():
    usual = plots.figure(entry("dose_response"))._repr_svg_()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert plots.figure(entry("dose_response"))._repr_svg_() == usual
        assert matplotlib.rcParams["font.size"] == 30


def test_saved_plots_have_safe_distinct_names(tmp_path):
    sly = claim(task="../../Étude x")
    results = [
        entry("dose_response", "monotonicity", claim=sly),
        entry("dose_response", "selectivity", claim=sly),
        entry("circuit_probe", options={"variable": "a"}),
        entry("circuit_probe", options={"variable": "b"}),
        entry("ce_delta", claim=None),
    ]
    written = plots.save_plots(make_record(results), tmp_path / "plots")
    names = ["1-tude-x-dose-response.svg", "2-copy-labels.svg", "2-copy-labels-2.svg"]
    assert written == [tmp_path / "plots" / name for name in names]
    assert "Circuit probe accuracy: b" in texts(written[2].read_text(encoding="utf-8"))


def test_drawing_imports_neither_torch_nor_pyplot(pytestconfig):
    program = (
        "import sys; from pytest_circuitlens._report import page; from tests.report import drawn;"
        "from pytest_circuitlens._record import record;"
        "page.render_page(record.make_record([drawn.entry('effect_size')]));"
        "print({'torch', 'matplotlib.pyplot'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath).strip()
        == b"set()"
    )
