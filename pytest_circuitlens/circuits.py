"""Published circuits in GPT-2 small. Each goes with the task of the same name in `tasks`."""

from ._spec.circuit import Circuit

__all__ = ["acronyms", "copy_suppression", "greater_than", "induction", "ioi", "sequence_continuation"]


def ioi() -> Circuit:
    """The circuit for indirect object identification, from Wang et al. 2022 (arXiv:2211.00593).

    Returns
    -------
    Circuit
        Its 26 heads in seven roles, each at its token position.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> list(circuits.ioi()["name movers"])
    ['9.9@end', '9.6@end', '10.0@end']
    """
    return Circuit(
        {
            "name movers": _at("end", "9.9 9.6 10.0"),
            "backup name movers": _at("end", "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"),
            "negative name movers": _at("end", "10.7 11.10"),
            "S-inhibition": _at("end", "7.3 7.9 8.6 8.10"),
            "induction": _at("S2", "5.5 5.8 5.9 6.9"),
            "duplicate token": _at("S2", "0.1 0.10 3.0"),
            "previous token": _at("S1+1", "2.2 4.11"),
        }
    )


def greater_than() -> Circuit:
    """The greater-than circuit of Hanna et al. 2023, as listed in hannamw/gpt2-greater-than.

    Returns
    -------
    Circuit
        10 heads and 8 MLPs.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> circuits.greater_than().roles
    ('heads', 'MLPs', 'upstream')
    """
    return Circuit(
        {
            "heads": ["5.1", "5.5", "6.9", "7.10", "8.8", "8.11", "9.1"],
            "MLPs": ["m8", "m9", "m10", "m11"],
            "upstream": ["0.1", "0.3", "0.5", "m0", "m1", "m2", "m3"],
        }
    )


def acronyms() -> Circuit:
    """The acronym circuit of García-Carrasco et al. 2024, as listed in jgcarrasco/acronyms_paper.

    Returns
    -------
    Circuit
        8 heads.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> list(circuits.acronyms()["letter movers"])
    ['8.11', '9.9', '10.10', '11.4']
    """
    return Circuit(
        {
            "letter movers": ["8.11", "9.9", "10.10", "11.4"],
            "other": ["5.8"],
            "previous token": ["1.0", "2.2", "4.11"],
        }
    )


def sequence_continuation() -> Circuit:
    """The circuit that continues a sequence of numerals, as listed in apartresearch/seqcont_circuits.

    Returns
    -------
    Circuit
        14 heads, and every MLP but that of layer 5.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> len(circuits.sequence_continuation())
    25
    """
    heads = {0: [1], 1: [5], 4: [4, 10], 5: [0], 6: [1, 6, 10], 7: [11], 8: [1, 6, 8, 9], 9: [1]}
    return Circuit(
        {
            "heads": [(layer, head) for layer in heads for head in heads[layer]],
            "MLPs": [f"m{layer}" for layer in range(12) if layer != 5],
        }
    )


def induction() -> Circuit:
    """The heads that are commonly called induction heads, with the previous-token heads that feed them.

    Returns
    -------
    Circuit
        7 heads. No single paper gives this list.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> list(circuits.induction()["previous token"])
    ['2.2', '4.11']
    """
    return Circuit({"induction": ["5.1", "5.5", "6.9", "7.2", "7.10"], "previous token": ["2.2", "4.11"]})


def copy_suppression() -> Circuit:
    """The copy-suppression head of McDougall et al. 2023.

    Returns
    -------
    Circuit
        One head. It works against the answer, so ablating it raises the score.

    Examples
    --------
    >>> from pytest_circuitlens import circuits
    >>> list(circuits.copy_suppression())
    ['10.7']
    """
    return Circuit({"copy suppression": ["10.7"]})


def _at(position: str, heads: str) -> list[str]:
    return [f"{head}@{position}" for head in heads.split()]
