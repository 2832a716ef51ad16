"""Random circuits of heads, MLPs, neurons or edges, drawn without a model."""

from pytest_circuitlens import Circuit
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._study.controls import Controls


def random_circuit(circuit, scope, rng, *, overlap=False):
    controls = Controls(part_set(circuit), scope, seeds=None, statistics=None)
    return Circuit(controls.draw_from(rng, overlap=overlap))
