"""What an intervention should give in any family, found from the weights' names and the pass itself.

It uses none of the package. An MLP is ablated by zeroing its weights. A vector reaches the stream by being added to
the result of the very addition in which the block puts what attention, or the MLP, wrote into the stream.
"""

import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tiny_families import HEADS, LAYERS

_BLOCKS = r"(?!.*(vision|visual|audio|image))(.*\.)?(layers?|h|blocks)"
_HEADS_OUT = (
    r"(?!.*(linear_attn|mamba|cross|encoder_attn))(.*(att|mixer|temporal)\w*\.)+"
    r"(o_proj|c_proj|out_proj|dense|Wo|output\.dense)"
)
_MLP_OUT = r"(?!.*(att|mamba))(.*\.)?(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|w2|Wo)"
_MLP_WEIGHT = (
    r"(?!.*(att|norm|router|gate\.|_hc|hyper|mlp_input|_scale))"
    r".*(mlp|feed_forward|ffn|moe|fc\d|fc_|experts|mixer\.(up|down)).*"
)
# Their attention and MLP feed a state-space layer and not the stream, so the sites are the modules' own outputs.
_NO_STREAM = ("zamba", "zamba2")


def blocks_of(model):
    stacks = (module for name, module in model.named_modules() if re.fullmatch(_BLOCKS, name))
    return next((s for s in stacks if isinstance(s, torch.nn.ModuleList) and len(s) >= LAYERS), [])


def block_of(model, layer):
    return blocks_of(model)[layer]


def matrix_of(model, layer, kind):
    """The one that reads the heads' outputs, for z and attn, or else the neurons."""
    pattern = _HEADS_OUT if kind in ("z", "attn") else _MLP_OUT
    return next(
        module for name, module in block_of(model, layer).named_modules() if re.fullmatch(pattern, name)
    )


def width_of(model, layer, kind):
    if kind not in ("z", "neurons"):
        return model.config.get_text_config().hidden_size
    matrix = matrix_of(model, layer, kind)
    return next(
        getattr(m, size) for m in matrix.modules() for size in ("in_features", "nx") if hasattr(m, size)
    )


@torch.no_grad()
def score(model, row, which="clean"):
    logits = model(torch.tensor([row[which]]), use_cache=False).logits[0, -1].double()
    return float(logits[row["answer"]] - logits[row["wrong"]])


def scores(model, rows):
    return np.array([score(model, row) for row in rows])


def without_head(model, rows, layer, head):
    """Its output is taken from the corrupt prompt."""
    matrix, seen, found = matrix_of(model, layer, "z"), [], []

    def swap(_, inputs):
        z = inputs[0].clone().unflatten(-1, (HEADS, -1))
        z[..., head, :] = seen[-1].unflatten(-1, (HEADS, -1))[..., head, :]
        return z.flatten(-2)

    for row in rows:
        with matrix.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
            score(model, row, "corrupt")
        with matrix.register_forward_pre_hook(swap):
            found.append(score(model, row))
    return np.array(found)


def without_mlp(model, rows, layer):
    """Its output is zero."""
    with ExitStack() as restore:
        for module, name, weight in _mlp_weights(block_of(model, layer)):
            restore.callback(setattr, module, name, weight)  # not in place, since layers may share a weight
            setattr(module, name, torch.nn.Parameter(torch.zeros_like(weight)))
        return scores(model, rows)


def steered(model, rows, layer, kind, vector):
    vector = torch.as_tensor(vector)
    if kind in ("attn", "mlp") and model.config.model_type not in _NO_STREAM:
        return np.array([_added_to_the_stream(model, row, layer, kind, vector) for row in rows])
    if kind in ("attn", "mlp"):
        hook = matrix_of(model, layer, kind).register_forward_hook(lambda _, __, y: y + vector)
    else:
        module = block_of(model, layer) if kind == "resid" else matrix_of(model, layer, kind)

        def before(_, args, kwargs):
            if args:
                return (args[0] + vector, *args[1:]), kwargs
            return args, kwargs | {"hidden_states": kwargs["hidden_states"] + vector}

        hook = module.register_forward_pre_hook(before, with_kwargs=True)
    with hook:
        return scores(model, rows)


def _mlp_weights(block):
    return [
        (module, name, weight)
        for place, module in block.named_modules()
        for name, weight in list(module.named_parameters(recurse=False))
        if re.fullmatch(_MLP_WEIGHT, f"{place}.{name}")
    ]


def _added_to_the_stream(model, row, layer, kind, vector):
    block = block_of(model, layer)
    weights = (
        matrix_of(model, layer, kind).parameters() if kind == "attn" else (w for *_, w in _mlp_weights(block))
    )
    weights = list(weights)
    with _Sums(weights).watching(block) as first:
        score(model, row)
    # Gemma 3n goes on to mix that stream into three others.
    number = 1 if model.config.model_type == "gemma3n_text" else first.count
    with _Sums(weights, number, vector).watching(block):
        return score(model, row)


class _Sums(TorchDispatchMode):
    """Counts a block's additions of what came of these weights to what came only of the block's input.

    The last of them is the one into the stream. The `vector` is added to the result of that of this `number`.
    """

    def __init__(self, weights, number=None, vector=None):
        super().__init__()
        self.number, self.vector, self.count, self.inside = number, vector, 0, False
        self.marks, self.alive = defaultdict(set), []
        for weight in weights:
            self.marks[_place(weight)].add("written")

    @contextmanager
    def watching(self, block):
        def enter(_, args, kwargs):
            self.alive.append(stream := args[0] if args else kwargs["hidden_states"])
            self.marks[_place(stream)].add("stream")
            self.inside = True

        with (
            block.register_forward_pre_hook(enter, with_kwargs=True),
            block.register_forward_hook(lambda *_: setattr(self, "inside", False)),
            self,
        ):
            yield self

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if self.inside:
            read = [self.marks[_place(x)] for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            is_sum = function.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
            if is_sum and {"stream"} in read and any("written" in marks for marks in read):
                self.count += 1
                if self.count == self.number:
                    result += self.vector
            for output in tree_leaves(result):
                if isinstance(output, torch.Tensor) and output.numel():
                    self.alive.append(output)  # or another tensor would take its place, and its marks
                    self.marks[_place(output)] |= set().union(*read)
        return result


def _place(tensor):
    return tensor.untyped_storage().data_ptr()
