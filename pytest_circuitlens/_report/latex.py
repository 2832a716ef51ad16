"""Results as LaTeX for a paper, with one table for each claim.

It needs only booktabs, and compiles with any engine.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from .._errors import counted
from .._record.figures import number
from .._record.record import Estimate, Record
from . import across, naming, terminal
from .rows import Cell
from .tables import SideBySide, tables

MAX_TEXT = 300  # the most characters of a title or a name
MAX_ROWS = 36  # so that a table fits the height of a page
MAX_MODELS = 5  # so that it fits the width
_FIRST_LINE = "% Circuit claims, written by pytest-circuitlens. Needs \\usepackage{booktabs}."

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SIGNS = "leq geq neq approx pm times cdot rightarrow leftarrow leftrightarrow infty in"
_COMMANDS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # Braced, because after \\ or a rule LaTeX would read these as the command's argument.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "{''}",
    "`": "{}`{}",
    "−": "$-$",
    "\N{NO-BREAK SPACE}": "~",
    **{
        sign: f"$\\{name}$"
        for sign, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True)
    },
    **{sign: f"$\\{name}$" for sign, name in zip("≤≥≠≈±×·→←↔∞∈", _SIGNS.split(), strict=True)},
}
_AS_THEY_ARE = "ßæÆœŒøØłŁı¿¡–—‘’“”…°§"
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_COMPARISONS = {">": ">", "<": "<", ">=": r"\geq ", "<=": r"\leq "}


def render_latex(record: Record) -> str:
    lines = [_FIRST_LINE, f"% {terminal.tally(record)}"]
    found = tables(record)
    titles = Counter(table.name for table in found)
    for table in found:
        title = table.name if titles[table.name] == 1 else f"{table.name} ({table.place})"
        lines += (_one_model if len(table.models) == 1 else _several_models)(table, _caption(table, title))
    lines += [
        f"% Not measured: {terminal.printable(text)[:1000]}" for text in terminal.unmeasured(record.results)
    ]
    return "\n".join(lines) + "\n"


def escaped(text: str) -> str:
    """Escape text so that it prints as itself.

    A character that pdfLaTeX has no glyph for prints as its code point.
    """
    shown = unicodedata.normalize("NFC", terminal.visible(text))
    shown = shown if len(shown) <= MAX_TEXT else f"{shown[:MAX_TEXT]}…"
    return re.sub(r"-(?=-)", "-{}", "".join(map(_character, shown)))


def _character(sign: str) -> str:
    if sign in _COMMANDS or sign.isascii() or sign in _AS_THEY_ARE:
        return _COMMANDS.get(sign, sign)
    letter, *accents = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(sign):04X}{{]}}"


def _one_model(table: SideBySide, about: str) -> Iterator[str]:
    marks: dict[str, str] = {}
    rows = [
        [
            escaped(name.rstrip()),
            _number(cell.estimate.value),
            _interval(cell.estimate),
            _threshold(line.comparison, line.bound),
            "" if cell.estimate.control is None else _number(cell.estimate.control),
            escaped(cell.verdict.replace("_", " ")) + _marked(cell.flags, marks),
        ]
        for name, (line, (cell,)) in table.chosen(reported=True).items()
        if cell
    ]
    header = ["Quantity", "Value", r"95\% interval", "Threshold", "Control", "Verdict"]
    caption = f"{about} The control is the median of random circuits.{_key(marks)}"
    for start in range(0, len(rows), MAX_ROWS):
        yield from _float(caption, "lrclrl", header, rows[start : start + MAX_ROWS])


def _several_models(table: SideBySide, about: str) -> Iterator[str]:
    chosen = table.chosen(reported=True)
    for first in range(0, len(table.models), MAX_MODELS):
        columns = slice(first, first + MAX_MODELS)
        marks: dict[str, str] = {}
        rows = []
        for name, (line, cells) in chosen.items():
            values = [_value(cell, marks) for cell in cells[columns]]
            intervals = [_interval(cell.estimate) if cell else "" for cell in cells[columns]]
            rows.append([escaped(name.rstrip()), *values])
            needs = _threshold(line.comparison, line.bound)
            rows.append(
                [text and rf"{{\scriptsize {text}}}" for text in (needs and f"needs {needs}", *intervals)]
            )
        header = ["Quantity", *map(escaped, table.labels[columns])]
        caption = (
            rf"{about} Under each value is its 95\% interval. "
            f"A value with no mark meets its threshold, if it has one.{_key(marks)} {across.remark(table)}"
        )
        for start in range(0, len(rows), MAX_ROWS):
            shown = [row for row in rows[start : start + MAX_ROWS] if any(row)]
            yield from _float(caption.rstrip(), "l" + "c" * (len(header) - 1), header, shown)


def _float(caption: str, columns: str, header: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield from (
        "",
        r"\begin{table}[tbp]",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{caption}}}",
        r"\smallskip",
    )
    yield from (
        rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        r"\toprule",
        rf"{' & '.join(header)} \\",
        r"\midrule",
    )
    yield from (rf"{' & '.join(row)} \\" for row in rows)
    yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")


def _caption(table: SideBySide, title: str) -> str:
    claim = table.claim
    setting = naming.setting(claim, table.entries).removesuffix(f", {claim.engine} engine")
    if len(table.models) > 1:
        method = setting[setting.index(f", {counted(claim.prompts, 'prompt')}") :]
        return f"{escaped(title)}: {', '.join(map(escaped, table.models))}{escaped(method)}."
    return f"{escaped(title)}: {escaped(setting)}."


def _value(cell: Cell | None, marks: dict[str, str]) -> str:
    if cell is None:
        return "not run"
    return _number(cell.estimate.value) + _marked(cell.cautions, marks)


def _marked(words: Sequence[str], marks: dict[str, str]) -> str:
    """Return a superscript letter for each word, and add new ones to `marks` for the caption."""
    letters = sorted(marks.setdefault(word, chr(ord("a") + len(marks) % 26)) for word in words)
    return rf"\textsuperscript{{{','.join(letters)}}}" if letters else ""


def _key(marks: dict[str, str]) -> str:
    return "".join(
        rf" \textsuperscript{{{letter}}}{escaped(word.replace('_', ' ').capitalize())}."
        for word, letter in marks.items()
    )


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"${_powers(number(value))}$"


def _interval(estimate: Estimate) -> str:
    text = terminal.interval(estimate)
    return text and f"${_powers(text)}$"


def _threshold(comparison: str, bound: float | None) -> str:
    return "" if bound is None else f"${_COMPARISONS[comparison]}{{{_powers(f'{bound:.10g}')}}}$"


def _powers(text: str) -> str:
    return re.sub(r"e([-+][0-9]+)", lambda found: rf"{{\cdot}}10^{{{int(found[1])}}}", text)
