"""Drawing a random subspace that is as hard to beat as the claim's own directions, but is no copy of them."""

from __future__ import annotations

from .._deferred import np

# Ablating a control may remove at most this share of the activation along the circuit's own directions. Where those
# hold most of the variance, a draw with the covariance would otherwise be a copy, and the cleanest claims would fail.
MOST_OVERLAP = 0.25
# The share of a draw's length that is isotropic noise. It gives a control the full rank that few prompts cannot.
NOISE = 0.01


def random_rows(
    rank: int, spread: np.ndarray | None, span: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Orthonormal rows, [rank, d], drawn with the covariance `spread @ spread`, or isotropically if that is None.

    `span` has orthonormal rows too, and the cosine with it is capped. It may have none.
    """
    width = span.shape[1]
    drawn = rng.standard_normal((rank, width))
    if spread is not None and (size := np.linalg.norm(spread)) > 0:
        drawn = drawn @ spread / size + NOISE / width**0.5 * rng.standard_normal((rank, width))
    columns, triangle = np.linalg.qr(drawn.T)
    rows = (columns * np.sign(np.diag(triangle))).T  # keep the draw's signs, which matter to steering
    return _turned_away(rows, span, spread) if len(span) else rows


def _turned_away(rows: np.ndarray, span: np.ndarray, spread: np.ndarray | None) -> np.ndarray:
    """Rotate each principal vector of `rows` away from `span`, as far as MOST_OVERLAP requires.

    Two subspaces whose ranks add up to more than the width must share some vectors. Those stay as they are.
    """
    mixing, cosines, nearest = np.linalg.svd(rows @ span.T, full_matrices=False)
    principal, inside = mixing.T @ rows, nearest @ span
    outside = principal - cosines[:, None] * inside
    sines = np.linalg.norm(outside, axis=1)
    outside /= np.maximum(sines, 1e-6)[:, None]
    most = _largest_cosines(inside, outside, spread)[:, None]
    close = (cosines > most[:, 0]) & (sines > 1e-6)
    turned = most * inside + np.sqrt(1 - most**2) * outside
    return rows + mixing[:, close] @ (turned - principal)[close]


def _largest_cosines(inside: np.ndarray, outside: np.ndarray, spread: np.ndarray | None) -> np.ndarray:
    """For each pair of unit rows, the largest cos θ at which cos θ × inside + sin θ × outside is allowed.

    Ablating that vector removes the share cos θ × (cos θ + slope × sin θ) of the activation along `inside`, where
    `slope` is the regression of the activation along `outside` on it. With no slope, the cosine is 0.5.
    """
    slope = np.zeros(len(inside))
    if spread is not None:
        along, across = inside @ spread, outside @ spread
        slope = ((along * across).sum(1) / np.maximum(np.square(along).sum(1), 1e-300)).clip(0, 1e6)
    return np.cos((np.arctan(slope) + np.arccos((2 * MOST_OVERLAP - 1) / np.hypot(1, slope))) / 2)
