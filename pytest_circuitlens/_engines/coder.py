"""Coder: encodes and decodes activations with a sparse dictionary, in chunks that fit the memory budget.

x = bias + features(x, all) @ directions(all) + error. A centred dictionary does not see each row's mean over the
width. `reconstruct` adds that mean back, so it is no part of the error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ClaimError, gist
from .._modules.precision import WideArithmetic
from .._parts.dictionary import Dictionary, checked_index, weights
from .._parts.files.dictionary_settings import SCALES, Design
from .._parts.files.wrapped import tensors_of
from .transfer import sent

DEFAULT_MEMORY = 2**28
_COPIES = 6  # the most float32 tensors of a chunk's size that are alive at once
Indices = Sequence[int] | Tensor
Vectors = dict[str, Tensor]  # each [features]


def _standard(z: Tensor, v: Vectors, k: int) -> Tensor:
    return z.add_(v["b_enc"]).relu_()


def _jumprelu(z: Tensor, v: Vectors, k: int) -> Tensor:
    return z.add_(v["b_enc"]).masked_fill_(z <= v["threshold"], 0).relu_()


def _gated(z: Tensor, v: Vectors, k: int) -> Tensor:
    closed = z + v["b_gate"] <= 0
    return z.mul_(v["r_mag"].exp()).add_(v["b_mag"]).relu_().masked_fill_(closed, 0)


def _topk(z: Tensor, v: Vectors, k: int) -> Tensor:
    values, kept = _standard(z, v, k).topk(k, sorted=False)
    return z.zero_().scatter_(1, kept, values)


def _groupmax(z: Tensor, v: Vectors, k: int) -> Tensor:
    groups = _standard(z, v, k).unflatten(1, (k, -1))
    values, kept = groups.max(2, keepdim=True)
    return groups.zero_().scatter_(2, kept, values).flatten(1)


class Architecture(NamedTuple):
    activate: Callable[[Tensor, Vectors, int], Tensor]  # applied to x @ W_enc, which it may overwrite
    competes: bool  # as in TopK, a feature depends on the others, so all must be computed


ARCHITECTURES = {
    "standard": Architecture(_standard, competes=False),
    "jumprelu": Architecture(_jumprelu, competes=False),
    "gated": Architecture(_gated, competes=False),
    "topk": Architecture(_topk, competes=True),
    "groupmax": Architecture(_groupmax, competes=True),
}


class Coder:
    """Its methods take x, [rows, d], of any float type, and give float32 on `device`.

    `memory` is the most bytes that a call uses beside the weights and its result, though a chunk has at least one row.
    `width` is the site's width, if known. It is checked, and a wrapped object that states no width is tried with it.
    """

    @torch.no_grad()
    def __init__(
        self,
        dictionary: Dictionary,
        device: str | torch.device = "cpu",
        memory: int = DEFAULT_MEMORY,
        *,
        width: int | None = None,
    ) -> None:
        self.dictionary, self.device, self.memory = dictionary, torch.device(device), memory
        if width and dictionary.width:
            self._check_width(width)
        self._maps = (
            _Saved(dictionary, dictionary.design, self.device)
            if dictionary.design
            else _Wrapped(dictionary, width, self.device)
        )
        self.bias = self._maps.bias  # [d]
        self.width, self.size = len(self.bias), self._maps.size
        dictionary.width, dictionary.size = self.width, self.size

    @torch.no_grad()
    def features(self, x: Tensor, indices: Indices) -> Tensor:
        """The activations of these features: [rows, features]."""
        columns = self._columns(indices)
        out = torch.empty(len(x), len(columns), dtype=torch.float32, device=self.device)
        if self._maps.competes:
            for rows, chunk in self._chunks(x, max(self.size, len(columns))):
                out[rows] = self._maps.encode(chunk)[:, columns]
            return out
        for part in self._slices(len(columns), self.width):  # choosing columns copies their weights
            for rows, chunk in self._chunks(x, len(columns[part])):
                out[rows, part] = self._maps.encode(chunk, columns[part])
        return out

    @torch.no_grad()
    def directions(self, indices: Indices) -> Tensor:
        """The decoder rows of these features: [features, d]."""
        columns = self._columns(indices)
        out = torch.empty(len(columns), self.width, dtype=torch.float32, device=self.device)
        for part in self._slices(len(columns), self.size + self.width):
            out[part] = self._maps.directions(columns[part])
        return out

    @torch.no_grad()
    def reconstruct(self, x: Tensor) -> Tensor:
        """The reconstruction, [rows, d]. The error is x minus this."""
        out = torch.empty(x.shape, dtype=torch.float32, device=self.device)
        for rows, chunk in self._chunks(x, self.size):
            out[rows] = self._maps.decode(self._maps.encode(chunk))
            if self.dictionary.centred:
                out[rows] += x[rows].to(out).mean(1, keepdim=True)
        return out

    @torch.no_grad()
    def activity(self, x: Tensor) -> Tensor:
        """[size]: on how many rows each feature is not zero."""
        counts = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        for _, chunk in self._chunks(x, self.size):
            counts += self._maps.encode(chunk).count_nonzero(0)
        return counts

    def _chunks(self, x: Tensor, columns: int) -> Iterator[tuple[slice, Tensor]]:
        self._check_width(x.shape[1])
        for rows in self._slices(len(x), columns + self.width):
            chunk = x[rows].to(self.device, torch.float32)
            yield rows, chunk - chunk.mean(1, keepdim=True) if self.dictionary.centred else chunk

    def _slices(self, count: int, numbers_each: int) -> Iterator[slice]:
        step = max(1, int(self.memory) // (4 * _COPIES * numbers_each))
        return (slice(start, start + step) for start in range(0, count, step))

    def _columns(self, indices: Indices) -> Tensor:
        columns = torch.as_tensor(indices, dtype=torch.int64)
        for index in columns.aminmax() if len(columns) else ():
            checked_index(self.dictionary, index)
        return sent(columns, self.device)

    def _check_width(self, width: int) -> None:
        sae = self.dictionary
        if width != sae.width:
            trained = f" It was trained on {sae.model_name}." if sae.model_name else ""
            raise ClaimError(
                f"The dictionary {sae.name} has width {sae.width}, and {sae.site} has width {width}.{trained} "
                "Use a dictionary of this model and site."
            )


class _Saved:
    """A dictionary that was read from files, with its scales folded into its weights."""

    def __init__(self, dictionary: Dictionary, design: Design, device: torch.device) -> None:
        # Copied, since the tensors may be memory-mapped, and would change if their file were written.
        v = {name: tensor.to(device, torch.float32, copy=True) for name, tensor in weights(dictionary)}
        for name, tensor in v.items():
            # An infinite threshold is a way to switch a feature off.
            ends = torch.stack(tensor.aminmax())
            if ends.isnan().any() or (name != "threshold" and ends.isinf().any()):
                raise ClaimError(
                    f"The dictionary {dictionary.source or dictionary.name} has NaN or an infinity in {name}. Use a "
                    "checkpoint that had not diverged."
                )
        if design.sparsify:
            v["W_enc"], v["b_enc"] = v.pop("encoder.weight").T, v.pop("encoder.bias")
        self._encoder, self._decoder, self.bias = v.pop("W_enc"), v.pop("W_dec"), v.pop("b_dec")
        self._encoder *= design.scale
        self._decoder /= design.scale
        self.bias /= design.scale
        if design.rescaled:
            norms = self._decoder.norm(dim=1)
            self._encoder *= norms
            v["b_enc"] *= norms
            self._decoder /= norms.where(norms > 0, 1)[:, None]
        for name in v.keys() & SCALES:
            self._decoder *= v.pop(name)[:, None]
        self._vectors, self._design, self.size = v, design, design.size
        self._activate, self.competes = ARCHITECTURES[design.architecture]

    def encode(self, x: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        z = (x - self.bias if self._design.shifts_input else x) @ self._encoder[:, columns]
        return self._activate(z, {name: v[columns] for name, v in self._vectors.items()}, self._design.k or 0)

    def decode(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self._decoder)

    def directions(self, columns: Tensor) -> Tensor:
        return self._decoder[columns]


class _Wrapped:
    """The user's own object. It is called on its own device, and never changed."""

    competes = True

    def __init__(self, dictionary: Dictionary, width: int | None, device: torch.device) -> None:
        self._sae, self._name, self._device = dictionary.wrapped, dictionary.name, device
        tensors = [t for t in tensors_of(self._sae) if isinstance(t, Tensor) and t.is_floating_point()]
        self._like = max(
            tensors, key=Tensor.numel, default=torch.empty(0, dtype=torch.float32, device=device)
        )
        self._pairs = False  # sparsify's features are (values, indices)
        self.size = dictionary.size or 0
        known = dictionary.width or width
        widths = [known] if known else sorted({length for tensor in tensors for length in tensor.shape})
        failure = "It holds no tensor that shows its width."
        # Half-precision weights get float32 arithmetic, as a model's do, unless the object's code refuses it.
        dtypes = dict.fromkeys([torch.promote_types(self._like.dtype, torch.float32), self._like.dtype])
        for tried, self._dtype in product(widths, dtypes):
            x = torch.randn(8, tried, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).to(
                device
            )
            try:
                features = self.encode(x)
                if features.dim() == 2 and len(features) == len(x) and self.decode(features).shape == x.shape:
                    break
                failure = f"At width {tried} its results have other shapes."
            except Exception as error:
                failure = f"At width {tried} it raises {gist(error)}"
        else:
            raise ClaimError(
                f"Cannot run the dictionary {self._name}. {failure} Its encode must take [rows, width] to "
                f"[rows, features], and its decode back, at the width of {dictionary.site}."
            )
        self.size = features.shape[1]
        self.bias = self.decode(torch.zeros_like(features[:1]))[0]
        self._check(x, features)

    def _check(self, x: Tensor, features: Tensor) -> None:
        """Refuse an encoder that is not a function of one token, and a decoder that is not affine."""
        if not _close(torch.cat([self.encode(row[None]) for row in x]), features):
            raise ClaimError(
                f"The dictionary {self._name} gives a token other features when it is encoded again alone, as "
                "dropout or BatchTopK in training does. Call its eval(), or use its inference form."
            )
        columns = torch.arange(min(self.size, 4), device=self._device)
        mixed = torch.zeros_like(features[:2])
        mixed[:, columns] = torch.tensor([[2.0], [16.0]], dtype=torch.float32, device=self._device)
        if not _close(self.decode(mixed), self.bias + mixed[:, columns] @ self.directions(columns)):
            raise ClaimError(
                f"The decode of the dictionary {self._name} is not a bias plus a sum of features, so a feature has "
                "no fixed direction. Use one with a linear decoder."
            )

    def encode(self, x: Tensor, columns: Any = None) -> Tensor:
        by_head = getattr(self._sae, "hook_z_reshaping_mode", False)  # SAELens then joins the last two axes
        found = self._call(self._sae.encode, x[:, None] if by_head else x)
        if hasattr(found, "top_indices"):
            self._pairs, values = True, found.top_acts
            found = values.new_zeros(len(x), self.size).scatter_(1, found.top_indices, values)
        return found.to_dense().to(self._device, torch.float32)

    def decode(self, features: Tensor) -> Tensor:
        if self._pairs:
            kept = features.abs().topk(max(1, int(features.count_nonzero(1).max()))).indices
            x = self._call(self._sae.decode, features.gather(1, kept), kept.to(self._like.device))
        else:
            x = self._call(self._sae.decode, features)
        return x.flatten(1).to(self._device, torch.float32)

    def directions(self, columns: Tensor) -> Tensor:
        amount = 1024.0  # large, so that little is lost when the bias is rounded and subtracted
        one = self.bias.new_zeros(len(columns), self.size).scatter_(1, columns[:, None], amount)
        return (self.decode(one) - self.bias) / amount

    def _call(self, method: Callable[..., Any], x: Tensor, *more: Tensor) -> Any:
        x = x.to(self._like.device, self._dtype, copy=True)  # it may work in place
        with nullcontext() if self._dtype == self._like.dtype else WideArithmetic():
            return method(x, *more)


def _close(a: Tensor, b: Tensor) -> bool:
    """The tolerance is loose, since the object may work in half precision."""
    return bool((a - b).norm() <= 0.05 * b.norm() + 1e-6)
