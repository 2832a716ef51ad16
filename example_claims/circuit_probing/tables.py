"""The tables and plots of the replication, from the results of a run.

    pytest example_claims/circuit_probing --circuit-json=out/main.json --junitxml=out/main.xml
    pytest example_claims/circuit_probing -m slow --circuit-json=out/slow.json --junitxml=out/slow.xml
    python -m example_claims.circuit_probing.tables out --images docs/images --curves curves.csv

The folder may hold several runs; the latest result of each test counts.
"""

import argparse
import json
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

from matplotlib.figure import Figure

from pytest_circuitlens.probing import BlockSearch

VARIABLES = ["a_squared", "minus_b_squared", "a_plus_b", "a_minus_b"]
TASKS = ["task1", "task2"]
PROBES = ["linear", "nonlinear"]
LANGUAGE_TASKS = ["agreement", "himself", "herself"]
PAPER_ON_GPT2 = {
    "test_4_language": {"knn_accuracy": "1.000, 0.998, 0.998", "circuit_neurons": "455, 492, 492"},
    "test_4_medium": {"knn_accuracy": "1.000, 0.996, 0.996", "circuit_neurons": "948, 1031, 1031"},
}


class NotRun(Exception):
    """The folder lacks a result."""


class Results:
    """Each test's measurement and `figures`, found by parts of the test's name."""

    def __init__(self, folder):
        self._entries, self._figures = {}, {}
        for path in sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime):
            self._entries |= {
                e["nodeid"]: e for e in json.loads(path.read_text())["results"] if e["quantities"]
            }
        for path in sorted(folder.glob("*.xml"), key=lambda path: path.stat().st_mtime):
            for case in ElementTree.parse(path).iter("testcase"):
                figures = self._figures[f"{case.get('classname')}::{case.get('name')}"] = {}
                for item in case.iter("property"):
                    with suppress(ValueError):  # the plugin's own properties are plain text
                        figures[item.get("name")] = json.loads(item.get("value"))

    def entry(self, *parts):
        return _only(self._entries, parts)

    def value(self, quantity, *parts):
        return self.entry(*parts)["quantities"][quantity]["value"]

    def figures(self, *parts):
        return _only(self._figures, parts)


def _only(by_name, parts):
    found = [name for name in by_name if all(part in name for part in parts)]
    if not found:
        raise NotRun(f"no result matches {parts}.")
    if len(found) > 1:
        raise ValueError(f"{parts} matches several tests: {found}. Leave one run of each in the folder.")
    return by_name[found[0]]


def shown(values, digits=2):
    return ", ".join(f"{value:.{digits}f}" for value in values)


def experiment_1(results):
    def knn(*tests):
        names = zip([tests[0]] * 2 + [tests[1]] * 2, VARIABLES, strict=True)
        return shown(results.value("knn_accuracy", "test_1_algorithm", test, f"[{v}]") for test, v in names)

    yield (
        "Circuit accuracy for a², −b², a+b, a−b",
        "0.99, 0.99, 0.01, 0.01",
        knn("each_square", "attention_computes_neither"),
    )
    yield "The same in the MLP", "0.66, 0.48, 0.01, 0.01", knn("mlp_scores", "mlp_computes")
    ablated = results.entry("at_chance")["details"]["ablated_accuracy"]
    yield "Model accuracy without the a² circuit", "0.01", shown([ablated])
    papers = {
        "linear": ("1.00, 1.00, 0.00, 0.00", "0.06, 0.07, 0.01, 0.01"),
        "nonlinear": ("1.00, 1.00, 0.01, 0.01", "0.55, 0.66, 0.01, 0.01"),
    }
    for probe in PROBES:
        labels = f"{probe.capitalize()} probe (here `residual_probe`)", "The same after the MLP"
        for test, label, paper in zip(("read_the_squares", "read_less"), labels, papers[probe], strict=True):
            found = results.figures(test, f"[{probe}]")
            yield label, paper, shown(found[v] for v in VARIABLES)
    tests = "das_finds_the_squares", "das_finds_less", "orthogonal"
    das, late, oblique = (results.figures("test_1_baselines", test) for test in tests)
    yield "Boundless DAS", "0.98, 0.99, 0.01, 0.01", shown(das[v]["accuracy"] for v in VARIABLES)
    yield (
        "The same after the MLP, a² and −b²",
        "0.02, 0.02",
        shown(late[v]["accuracy"] for v in VARIABLES[:2]),
    )
    yield "A linear swap that need not be orthogonal", "", shown(oblique[v] for v in VARIABLES)
    for probe in PROBES:
        found = [results.figures("test_1_baselines", f"[{v}-{probe}]") for v in VARIABLES]
        yield (
            f"Counterfactual embeddings flip the {probe} probe",
            "1.00, 1.00, 1.00, 1.00" if probe == "linear" else "1.00, 1.00, 0.01, 0.01",
            shown(f["probe_flips"] for f in found),
        )
        yield "... and the model", "at most 0.02", shown(f["model_flips"] for f in found)
    for variable, name, paper in (("a_squared", "a²", "3, 10"), ("a_plus_b", "a+b", "264, 61")):
        found = results.figures(f"learns_{variable}")
        yield f"Epochs to learn {name}: trained, fresh", paper, f"{found['trained']}, {found['fresh']}"


def experiment_2(results):
    def values(quantity, *parts):
        return shown(results.value(quantity, "test_2", task, *parts) for task in TASKS)

    def figures(*parts):
        return [results.figures("test_2", task, *parts) for task in TASKS]

    for variable in ("shared", "free"):
        found = values("knn_accuracy", "attention_computes", variable)
        yield f"Circuit accuracy, {variable} variable", "1.00, 1.00", found
    yield "... in the MLP", "0.72, 0.76", values("knn_accuracy", "mlp_scores")
    for label, test, which, paper in (
        ("Shared circuit ablated: accuracy on its own task", "the_shared_circuit", "own", "0.04, 0.04"),
        ("... on the other task", "the_shared_circuit", "other", "0.04, 0.04"),
        ("Free circuit ablated: accuracy on its own task", "breaks_its_own_task", "own", "0.03, 0.05"),
        ("... on the other task", "breaks_its_own_task", "other", "0.28, 0.48"),
    ):
        yield label, paper, shown(found[which] for found in figures(test))
    overlaps = results.figures("free_circuits_differ", "task1")
    for label, matrix, paper in (
        ("Overlap of the two free circuits, in queries, keys and values", "qkv", "about 0.2"),
        ("... in queries", "q", ""),
        ("... in keys", "k", ""),
        ("... in values", "v", ""),
        ("... in the output matrix", "o", "about 1.0"),
    ):
        yield label, paper, shown([overlaps[matrix]["overlap"]])
    read = figures("authors_settings")
    for variable in ("shared", "free"):
        found = shown(f["linear"][variable] for f in read)
        yield (
            f"{variable.capitalize()} variable: linear probe with the authors' settings",
            "1.00, 1.00",
            found,
        )
        found = values("probe_accuracy", "probes_read", f"{variable}-linear")
        yield "... linear `residual_probe`", "", found
    yield "Unused variable: circuit accuracy", "0.25, 0.28", values("knn_accuracy", "does_not_compute")
    for probe, paper in zip(PROBES, ("0.33, 0.21", "0.85, 0.81"), strict=True):
        found = shown(f[probe]["unused"] for f in read)
        yield f"... {probe} probe with the authors' settings", paper, found
        yield f"... {probe} `residual_probe`", "", values("probe_accuracy", f"test_a_{probe}_probe")
    for variable, paper in (("shared", "0.93, 0.93"), ("free", "0.93, 0.94")):
        found = shown(f["accuracy"] for f in figures("das_finds", variable))
        yield f"Boundless DAS, {variable} variable", paper, found
    oblique = figures("not_be_orthogonal")
    yield "A linear swap that need not be orthogonal, free variable", "", shown(f["free"] for f in oblique)
    yield (
        "The least cosine between the shared and the free variable's subspaces",
        "",
        shown(min(f["cosines"]) for f in oblique),
    )
    own, across = figures("not_the_model", "free"), figures("break_this_task")
    for label, found, name, paper in (
        ("Counterfactual embeddings, free variable: flip the probe", own, "probe_flips", "1.00, 1.00"),
        ("... and the model", own, "model_flips", "0.02, 0.02"),
        ("The same for the other task's free variable: flip the probe", across, "probe_flips", "1.00, 1.00"),
        ("... and leave the model's answer as it was", across, "model_keeps", "0.02, 0.02"),
    ):
        yield label, paper, shown(f[name] for f in found)


def checkpoints(results):
    return results.figures("forms_before")["curves"]


def experiment_3(results):
    curve, probed = results.figures("model_groks"), checkpoints(results)
    grokked = next(e for e, test in zip(curve["epoch"], curve["test_accuracy"], strict=True) if test >= 0.95)
    yield "Epochs to 95% test accuracy", "about 17,500", f"{grokked:,}"
    first, last = probed[0], probed[-1]
    best = max(
        (at for at in probed if at["test_accuracy"] < 0.35), key=lambda at: at["circuit a_squared attn0"]
    )
    label = "Best circuit accuracy for a² while test accuracy is under 0.35; that test accuracy"
    yield label, "0.94, 0.32", shown([best["circuit a_squared attn0"], best["test_accuracy"]])
    for at, name, variable, block, paper in (
        (first, "a² in attention", "a_squared", "attn0", "0.44, 0.94"),
        (last, "a² in attention", "a_squared", "attn0", "1.00, 1.00"),
        (last, "a² in the MLP", "a_squared", "m0", "0.58, 0.02"),
        (last, "b² in attention", "b_squared", "attn0", "0.55, 1.00"),
        (last, "b² in the MLP", "b_squared", "m0", "0.42, 0.07"),
    ):
        found = (at[f"{probe} {variable} {block}"] for probe in ("circuit", "linear"))
        yield f"Epoch {at['epoch']:,}, {name}: circuit, linear probe", paper, shown(found)


def write_curves(results, path):
    rows = checkpoints(results)
    lines = [",".join(rows[0]), *(",".join(str(round(value, 4)) for value in row.values()) for row in rows)]
    path.write_text("\n".join(lines) + "\n")


def ablations(results, file, paper):
    """The rows that both sizes of GPT-2 have."""
    entries = [results.entry(file, "sorts_prompts", f"[{task}]") for task in LANGUAGE_TASKS]
    for task, entry, theirs in zip(LANGUAGE_TASKS, entries, paper, strict=True):
        details = entry["details"]
        full, drops = details["model_accuracy"], details["control_drops"]
        found = full, details["ablated_accuracy"], full - sum(drops) / len(drops)
        label = f"Accuracy, {task}, `{details['block']}`: full, circuit ablated, mean of 5 random"
        yield label, theirs, shown(found, 3)
    yield "The largest random drop", "", shown((max(e["details"]["control_drops"]) for e in entries), 3)
    for name, digits in (("knn_accuracy", 3), ("circuit_neurons", 0), ("block_drop", 3)):
        found = (entry["quantities"][name]["value"] for entry in entries)
        yield f"`{name}`", PAPER_ON_GPT2[file].get(name, ""), shown(found, digits)


def experiment_4_small(results):
    paper = "0.945, 0.819, 0.950", "0.850, 0.770, 0.874", "0.726, 0.625, 0.728"
    yield from ablations(results, "test_4_language", paper)
    yield "`knn_accuracy` for shuffled labels", "", shown([results.value("knn_accuracy", "shuffled")], 3)
    shared = results.figures("also_serves")
    found = shared["overlap"], shared["accuracy"] - shared["ablated_accuracy"]
    yield "Agreement's circuit: its overlap with himself's, and its drop there", "", shown(found, 3)
    other_words = results.value("ablation_drop", "other_words", "costs_as_much")
    yield "`ablation_drop`, himself, on the words of `tasks.reflexives()`", "", shown([other_words], 3)
    for task, paper in (
        ("agreement", "`attn6` 0.126, `attn7` 0.051, `attn5` 0.049"),
        ("himself", "`attn6` 0.080, `m8` 0.064, `attn5` 0.059"),
    ):
        drops = {block: found["ablation_drop"].value for block, found in block_search(results, task).items()}
        first = ", ".join(f"`{b}` {drops[b]:.3f}" for b in sorted(drops, key=drops.get, reverse=True)[:3])
        yield f"The three largest drops in any block, {task}", paper, first


def experiment_4_medium(results):
    paper = "0.975, 0.955, 0.983", "0.904, 0.821, 0.914", "0.791, 0.723, 0.785"
    yield from ablations(results, "test_4_medium", paper)


def continuations(results):
    for prompt, *texts in results.figures("writes_other_words")["continuations"]:
        yield prompt, *(f"`{json.dumps(text)}`" for text in texts)


def block_search(results, task):
    blocks = results.figures("test_4_block_search", task)
    return BlockSearch(
        {
            block: {name: SimpleNamespace(**q) for name, q in found.items()}
            for block, found in blocks.items()
            if isinstance(found, dict)
        }
    )


def grokking_plot(results):
    curve, probed = results.figures("model_groks"), checkpoints(results)
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    titles = product(
        {"attn0": "attention", "m0": "the MLP"}.items(), {"a_squared": "a²", "b_squared": "b²"}.items()
    )
    for axes, ((block, where), (variable, name)) in zip(panels.flat, titles, strict=True):
        for split, colour in (("train", "#bbbbbb"), ("test", "#333333")):
            axes.plot(
                curve["epoch"],
                curve[f"{split}_accuracy"],
                color=colour,
                linewidth=0.7,
                label=f"model, {split}",
            )
        for probe, colour in (("circuit", "#0072b2"), ("linear", "#d55e00")):
            points = [(at["epoch"], at[f"{probe} {variable} {block}"]) for at in probed]
            axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4, label=f"{probe} probe")
        axes.set(xlabel="epoch", ylabel="accuracy", title=f"{name} in {where}", xticks=range(0, 20_001, 5000))
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


COLUMNS = "Figure", "Paper", "Here"
TABLES = {
    experiment_1: COLUMNS,
    experiment_2: COLUMNS,
    experiment_3: COLUMNS,
    experiment_4_small: COLUMNS,
    continuations: ("Prompt", "Full model", "Without the circuit"),
    experiment_4_medium: COLUMNS,
}
PLOTS = {
    "grokking.png": grokking_plot,
    "block_search.png": lambda results: block_search(results, "agreement").plot(),
    "block_search_reflexives.png": lambda results: block_search(results, "himself").plot(),
}


@contextmanager
def if_it_was_run():
    try:
        yield
    except NotRun as error:
        print(f"Left out: {error}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--images", type=Path, help="the folder for the plots")
    parser.add_argument("--curves", type=Path, help="the CSV file for experiment 3's curves")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    for table, columns in TABLES.items():
        print(f"\n{table.__name__}\n\n| {' | '.join(columns)} |\n|---|---|---|")
        with if_it_was_run():
            for row in table(results):
                print(f"| {' | '.join(row)} |")
    if arguments.curves:
        with if_it_was_run():
            write_curves(results, arguments.curves)
    for name, plot in PLOTS.items() if arguments.images else ():
        with if_it_was_run():
            plot(results).savefig(arguments.images / name, dpi=100)


if __name__ == "__main__":
    main()
