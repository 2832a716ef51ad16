"""Drawing a random subspace that is as hard to beat as the claim's own directions, but is no copy of them."""

from __future__ import annotations

from .._deferred import np

# The largest cosine between a control and the circuit's span. Where that span holds most of the variance, a draw
# with the covariance would otherwise be the circuit's own direction, and the cleanest claims would fail.
MOST_COSINE = 0.5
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
    return _turned_away(rows, span) if len(span) else rows


def _turned_away(rows: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Rotate each principal vector of `rows` that is too close to `span`, until its cosine is MOST_COSINE.

    Two subspaces whose ranks add up to more than the width must share some vectors. Those stay as they are.
    """
    mixing, cosines, nearest = np.linalg.svd(rows @ span.T, full_matrices=False)
    principal, inside = mixing.T @ rows, nearest @ span
    outside = principal - cosines[:, None] * inside
    sines = np.linalg.norm(outside, axis=1)
    close = (cosines > MOST_COSINE) & (sines > 1e-6)
    turned = MOST_COSINE * inside[close] + (1 - MOST_COSINE**2) ** 0.5 * outside[close] / sines[close, None]
    return rows + mixing[:, close] @ (turned - principal[close])
