"""Write docs/verdicts.md from a run of the example claims, or from the results files given as arguments."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from pytest_circuitlens._record.record import Entry
from pytest_circuitlens._report.outputs import read_record
from pytest_circuitlens._report.terminal import number, setting
from pytest_circuitlens._spec.catalogue import shown_name
from pytest_circuitlens._spec.results import OF_THE_MODEL

ROOT = Path(__file__).parents[1]
COLUMNS = {
    "ioi/test_ioi": "IOI",
    "ioi/test_wrong_circuit.py": "Name movers alone",
    "greater_than/": "Greater-than",
    "acronyms/": "Acronyms",
    "sequence_continuation/": "Sequences",
    "induction/": "Induction",
    "copy_suppression/": "Copy suppression",
    "ioi_edges/": "IOI edges",
    "pythia_greater_than/": "Greater-than in Pythia",
}
HYPOTHESIS_COLUMNS = {
    "hypothesis_tests/test_hypotheses.py::TestIoi": "IOI",
    "hypothesis_tests/test_hypotheses.py::TestGreaterThan": "Greater-than",
}
OPENING = """# Verdicts on the example claims

`python docs/make_verdicts.py` runs the claims in [`example_claims/`](../example_claims) and writes this page.
[Circuit probing](probing.md) has its own. The thresholds are the [protocols'](metrics.md), and no prompt, seed or
threshold was chosen for its verdict. A miss says that the circuit does not meet this test on our prompts by our
definitions, not that its paper is wrong.

✓ passed; ✗ a known failure; ≈ borderline; ? uninformative; + padded; † template-dependent; ‡ in sample;
– skipped or not computable; no mark: reported only; blank: the example does not test it.
"""
FLAGS = {"borderline": "≈", "uninformative": "?", "padded": "+", "template_dependent": "†", "in_sample": "‡"}


def run_examples() -> list[Entry]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        selection = ["example_claims", "--ignore=example_claims/circuit_probing", "-m", "slow or not slow"]
        subprocess.run(
            [sys.executable, "-m", "pytest", *selection, f"--circuit-json={results}"], cwd=ROOT, check=True
        )
        return read_record(results).results


def section(heading: str, columns: dict[str, str], entries: list[Entry]) -> list[str]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    settings, reasons = {}, defaultdict(list)
    for place, column in columns.items():
        for entry in entries:
            # Only the protocols' own tests: their ids end in the quantity.
            if not entry.key.startswith(f"example_claims/{place}") or not entry.metric:
                continue
            if not entry.nodeid.endswith("]") and ".claim.toml" not in entry.key:
                continue
            name = entry.nodeid.removesuffix("]").replace("[", "::").rpartition("::")[2]
            if entry.verdict == "reported" and entry.quantities:
                name = next((own for own in entry.quantities if own not in OF_THE_MODEL), name)
            value = entry.estimate(name).value
            mark = {"passed": "✓", "known_failure": "✗", "reported": "", "skipped": ""}[entry.verdict]
            flags = "".join(FLAGS[flag] for flag in entry.flags)
            cells[shown_name(name)][column] = (
                "–" if value is None else f"{number(value)} {mark}{flags}".strip()
            )
            if "superiority" in entry.quantities:
                cells["superiority"][column] = number(entry.quantities["superiority"].value)
            if entry.claim:
                settings[column] = (
                    f"{setting(entry.claim, [entry])}; full score {number(entry.quantities['full_score'].value)}"
                )
            if entry.reason:
                reasons[column, entry.reason].append(f"`{shown_name(name)}`")
    names = list(columns.values())
    lines = [f"## {heading}", "", f"| | {' | '.join(names)} |", "|---" * (len(names) + 1) + "|"]
    lines += [
        f"| `{name}` | {' | '.join(row.get(column, '') for column in names)} |" for name, row in cells.items()
    ]
    for column in names:
        lines += ["", f"**{column}**: {settings[column]}.", ""]
        lines += [
            f"- {', '.join(tests)}: {reason}" for (own, reason), tests in reasons.items() if own == column
        ]
    return [*lines, ""]


if __name__ == "__main__":
    given = [entry for path in sys.argv[1:] for entry in read_record(Path(path)).results]
    entries = given or run_examples()
    page = [
        OPENING,
        *section("The pharmacology lens", COLUMNS, entries),
        *section("Hypothesis tests", HYPOTHESIS_COLUMNS, entries),
    ]
    (ROOT / "docs" / "verdicts.md").write_text("\n".join(page).replace("\n\n\n", "\n\n"))
