"""Protocol D03's probes: can the label be read from the circuit's outputs?

Heads and MLPs are read at the last token, and neurons, features and directions at their own positions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from .._deferred import np
from .._errors import Inconclusive, NotApplicable, counted
from .._parts.kinds import KINDS
from .._parts.part import Member
from .._record.record import Entry
from .._spec.catalogue import Facts
from .._spec.part_set import PartSet
from .._spec.plots import Curve, Numbers, Plot
from .._spec.results import Finding
from .._study.bootstrap import interval, quantity, ratio
from .._study.damage import dose_orders, quarters
from .._study.study import Study
from .declaring import built_in, splits_mirrors

FOLDS, SHUFFLES = 5, 5
FEWEST_PER_LABEL, FEWEST_PROMPTS = 3, 20
KEPT_ACCURACY = 0.9


class _Probe:
    """A linear probe's data and its balanced accuracy.

    It uses the distinct prompts whose labels are common enough.
    """

    def __init__(self, study: Study) -> None:
        self.study, sample = study, study.sample
        distinct = [sample.prompts[row] for row in sample.bootstrap.first_rows]
        if any(prompt.label is None and len(prompt.answer_ids) > 1 for prompt in distinct):
            raise Inconclusive(
                "Some rows list several answers, so the probe has no single label to predict. Add a `label` field "
                "to each row, or skip this test."
            )
        labels = [
            repr(prompt.answer_phrases or prompt.answer_ids if prompt.label is None else prompt.label)
            for prompt in distinct
        ]
        counts = Counter(labels)
        usable = np.array([counts[label] >= FEWEST_PER_LABEL for label in labels])
        names, self.labels = np.unique(np.array(labels)[usable], return_inverse=True)
        if len(names) < 2 or usable.sum() < FEWEST_PROMPTS:
            raise Inconclusive(
                f"A probe needs 2 labels and {FEWEST_PROMPTS} distinct prompts, "
                f"counting only labels with {FEWEST_PER_LABEL} prompts or more; "
                f"there are {len(names)} and {usable.sum()}. Add prompts, or a coarser `label` field."
            )
        if not len(study.circuit):
            raise Inconclusive("The circuit is empty, so there is nothing to probe. Name its components.")
        self.left_out = int((~usable).sum())
        if self.left_out:
            study.caution(
                f"The probe leaves out {counted(self.left_out, 'prompt')}, "
                f"since a label needs {FEWEST_PER_LABEL} prompts."
            )
        self.rows, self.chance = sample.bootstrap.first_rows[usable], 1 / len(names)

    def accuracy(self, senders: list[Member], *, shuffled: bool = False) -> np.ndarray:
        """Return the bootstrap draws of the accuracy of a probe on these parts.

        A resample only reweights each prompt's cross-validated result. The probe is not fitted again.
        """
        study, senders = self.study, sorted(senders, key=str)
        labels = study.rng("shuffled labels").permutation(self.labels) if shuffled else self.labels
        prompts = study.sample.digest, self.rows.tolist(), labels.tolist()
        named = [(part.digest, place) for part, place in senders]
        key = (version("scikit-learn"), prompts, named, study.method.seed)
        hits = study.remember(key, lambda: {"hits": self._hits(senders, labels)})["hits"]
        by_label = np.zeros((2, labels.max() + 1, len(study.sample.prompts)))
        by_label[0, labels, self.rows], by_label[1, labels, self.rows] = hits, 1
        recalls = ratio(*study.sample.mean(by_label))  # NaN where a resample has no prompt with the label
        return ratio(np.nansum(recalls, 0), np.isfinite(recalls).sum(0))

    def _hits(self, senders: list[Member], labels: np.ndarray) -> np.ndarray:
        """For each prompt, the share of the shuffles in which a probe that was not trained on it gets it right."""
        import sklearn
        from sklearn.linear_model import RidgeClassifier
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_predict
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        # Read the whole circuit's outputs once, so that probes on its subsets find them in the cache.
        own = _senders(self.study.circuit)
        outputs = self.study.sample.outputs(own if set(senders) <= set(own) else senders)
        features = np.concatenate([outputs[sender][self.rows] for sender in senders], 1)
        hits, folds = np.zeros(len(labels)), min(FOLDS, np.bincount(labels).min())
        # A prompt and its mirror image go into the same fold.
        units = self.study.sample.bootstrap.unit_of_row[self.rows]
        groups = units if len(set(units)) < len(units) else None
        folding = StratifiedKFold if groups is None else StratifiedGroupKFold
        probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=1))
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            for seed in self.study.rng("folds").integers(2**31, size=SHUFFLES):
                splits = folding(min(folds, len(set(units))), shuffle=True, random_state=seed)
                hits += cross_val_predict(probe, features, labels, groups=groups, cv=splits) == labels
        return hits / SHUFFLES


def _senders(circuit: PartSet) -> list[Member]:
    """The parts whose outputs the probe reads. For an edge, that is its sender."""
    read = (
        Member(part.output, place if KINDS[part.kind].read_in_place else None)
        for part, place in circuit.members
    )
    return list(dict.fromkeys(read))


def _layer(sender: Member) -> int:
    """The last layer that contributes to this part. The residual stream that enters block n ends with layer n - 1."""
    return max(0, *(site.layer - (site.kind == "resid") for site in sender.part.sites))


@built_in(Facts("high", definition=splits_mirrors), default="> 0.7")
def subnetwork_probe(study: Study) -> Finding:
    """A linear probe can read the label from the circuit's outputs at the last token.

    Use it to see whether the circuit holds the information. It is the cross-validated, balanced accuracy of a
    ridge classifier that predicts each prompt's `label`, or else its answer. Chance is in the details.

    Does not show: That the model uses that information. Random heads often hold it too, so read the control.
    """
    circuits = [_senders(circuit) for circuit in study.circuits]
    probe = _Probe(study)
    with study.runner.machine.progress("probing", len(circuits)) as bar:
        draws = []
        for circuit in circuits:
            draws.append(probe.accuracy(circuit))
            bar.update()
    measured, shuffled = quantity(np.array(draws)), float(probe.accuracy(circuits[0], shuffled=True)[0])
    notes = []
    control, chance = measured.control, probe.chance
    if control is not None and control - chance > (measured.value - chance) / 2 > 0:
        notes.append(
            f"Random circuits reach a probe accuracy of {measured.control:.2f}, so much of what the probe "
            "reads is not special to this circuit."
        )
    return Finding(
        {"subnetwork_probe": measured},
        {"chance": probe.chance, "shuffled_accuracy": shuffled, "left_out": probe.left_out},
        [
            f"A probe reads the label from the circuit with an accuracy of {measured.value:.2f}. Chance is "
            f"{probe.chance:.2f}, and shuffled labels give {shuffled:.2f}."
        ],
        notes,
    )


def _share_plot(
    entry: Entry, shares: Numbers, accuracy: Numbers, chance: float | None = None
) -> Iterator[Plot]:
    yield Curve(
        shares,
        {"circuit": accuracy},
        levels={"chance": chance},
        xscale="percent",
        yrange=(0, 1),
        name="probe-by-share",
        title="Probe accuracy by share of the circuit",
        caption="The probe reads more and more of the circuit, the most damaging components first.",
        xlabel="share of the circuit that the probe reads",
        ylabel="balanced accuracy",
    )


@built_in(Facts("neither", definition=splits_mirrors), plot=_share_plot)
def boundary_sweep(study: Study) -> Finding:
    """The smallest share of the circuit from which the probe still reads the label.

    Use it to see how concentrated the information is. At 0.25, the most damaging quarter of the circuit keeps
    90% of the probe's accuracy above chance.

    Does not show: That the rest of the circuit is idle.
    """
    probe = _Probe(study)
    (order,) = dose_orders(study, [study.circuit])
    sizes = sorted({1, *quarters(len(order))[1:]}, reverse=True)
    gain = (
        np.array([probe.accuracy(_senders(study.circuit.subset(order[:size]))) for size in sizes])
        - probe.chance
    )
    if not (interval(gain[0])[0] or 0) > 0:
        raise Inconclusive(
            "The probe on the whole circuit is not clearly above chance, so there is no accuracy to keep. "
            "Check the labels."
        )
    shares = np.array(sizes) / len(order)
    smallest = np.where(gain >= KEPT_ACCURACY * gain[0], shares[:, None], 1).min(0)
    return Finding(
        {"boundary_sweep": quantity(smallest)},
        {"shares": shares.tolist(), "accuracy": (gain[:, 0] + probe.chance).tolist(), "chance": probe.chance},
        [
            f"In dose order, it takes {round(smallest[0] * len(order))} of {counted(len(order), 'component')} "
            f"to keep {KEPT_ACCURACY:.0%} of the probe's accuracy above chance."
        ],
    )


def _depth_plot(
    entry: Entry, layers: Numbers, accuracy: Numbers, chance: float | None = None
) -> Iterator[Plot]:
    yield Curve(
        layers,
        {"circuit": accuracy},
        levels={"chance": chance},
        xscale="integer",
        yrange=(0, 1),
        name="probe-by-layer",
        title="Probe accuracy by depth",
        caption="The probe reads the circuit's components up to each layer.",
        xlabel="last layer that the probe reads",
        ylabel="balanced accuracy",
    )


@built_in(Facts("neither", definition=splits_mirrors), plot=_depth_plot)
def epistemic_gradient(study: Study) -> Finding:
    """How fast the label becomes readable from the circuit as depth grows.

    Use it to see at which layers the information arrives. A probe reads the circuit's parts up to each layer,
    and the value is the slope of its accuracy against depth. Above 0, later parts add to it.

    Does not show: Where the label is computed: it may only be moved to the last token there.
    """
    senders = _senders(study.circuit)
    layers = sorted(set(map(_layer, senders)))
    if len(layers) < 2 and all(KINDS[kind].read_in_place for kind in study.scope.kinds):
        raise NotApplicable(
            f"The circuit's {study.scope.name} are read at one depth, so accuracy has no slope."
        )
    probe = _Probe(study)
    if len(layers) < 2:
        raise Inconclusive("The circuit lies in one layer, so accuracy has no slope against depth.")
    accuracy = np.array(
        [probe.accuracy([sender for sender in senders if _layer(sender) <= layer]) for layer in layers]
    )
    depth = np.array(layers) / (study.shape.layers - 1)
    slope = quantity((depth - depth.mean()) @ accuracy / (depth.var() * len(depth)))
    return Finding(
        {"epistemic_gradient": slope},
        {"layers": layers, "accuracy": accuracy[:, 0].tolist(), "chance": probe.chance},
        [
            f"The probe's accuracy goes from {accuracy[0, 0]:.2f} at layer {layers[0]} to "
            f"{accuracy[-1, 0]:.2f} with the circuit up to layer {layers[-1]}."
        ],
    )
