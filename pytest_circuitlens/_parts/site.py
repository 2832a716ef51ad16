"""Site: an activation that a run can read or edit, and the names that users may write for it."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._errors import ClaimError, brief

SITE_KINDS = ("resid", "z", "attn", "neurons", "mlp")  # in the order of a block's forward pass
STREAM_KINDS = ("resid", "attn", "mlp")  # the residual stream, and all that is added to it


class Site(NamedTuple):
    """An activation of one block, with one vector for each token.

    `resid` is the residual stream that enters the block. `z` is the outputs of its heads, concatenated. `neurons`
    is the input of the MLP's last matrix. `attn` and `mlp` are what attention and the MLP add to the stream.
    """

    kind: str
    layer: int

    def __str__(self) -> str:
        return f"{self.kind}{self.layer}"


class ModuleOutput(Site):
    """A site that the user named as a module's output, such as "blocks.6.mlp.hook_out".

    Some families apply a norm or a factor before adding that output to the stream. The name is then refused.
    """

    __slots__ = ()

    def refusal(self, between: str) -> ClaimError:
        return ClaimError(
            f"A direction or dictionary is named at a module's own output, and in this model {between} stands between "
            f"that and {self}, which is what reaches the stream. Use one that was made at {self}, and name it so."
        )


_LAYER = r"([0-9]{1,5})"
_BLOCK = rf"blocks\.{_LAYER}\."  # TransformerLens
_MODULE = rf"(?:[a-z_]+\.)*(?:layers|h)\.{_LAYER}"  # sparsify names the module whose output it reads
# Each row has a pattern, the kind of site, and a number to add to the layer in the name.
_NAMES: list[tuple[str, str, int]] = [
    (rf"resid ?{_LAYER}", "resid", 0),
    (rf"z ?{_LAYER}", "z", 0),
    (rf"attn ?{_LAYER}", "attn", 0),
    (rf"neurons ?{_LAYER}", "neurons", 0),
    (rf"(?:mlp|m) ?{_LAYER}", "mlp", 0),
    (_BLOCK + "hook_(?:resid_pre|in)", "resid", 0),
    (_BLOCK + "hook_(?:resid_post|out)", "resid", 1),
    (_BLOCK + r"attn\.(?:hook_z|o\.hook_in)", "z", 0),
    (_BLOCK + r"(?:hook_attn_out|ln1_post\.hook_out)", "attn", 0),
    (_BLOCK + r"mlp\.(?:hook_post|out\.hook_in)", "neurons", 0),
    (_BLOCK + r"(?:hook_mlp_out|ln2_post\.hook_out)", "mlp", 0),
    (_MODULE, "resid", 1),
]
_OUTPUTS = [
    (_BLOCK + r"attn\.(?:hook_out|o\.hook_out|hook_hidden_states)", "attn"),
    (_BLOCK + r"mlp\.(?:hook_out|out\.hook_out)", "mlp"),
    (_MODULE + r"\.(?:attn|attention|self_attn|self_attention)", "attn"),
    (_MODULE + r"\.mlp", "mlp"),
]
_REFUSED = {
    "resid_mid": "is the stream between attention and the MLP, which cannot be edited",
    r"ln_final\.hook_in": "is the stream after the last block: in a model of 12 layers, 'resid12'",
    r"hook_embed|^embed\.": "is 'resid0' only in a model that adds no position embedding. If so, write that",
    r"ln1\.hook_in": "is the stream that enters its block only where the norm comes first. If so, write that",
    "hook_mlp_in|hook_normalized": "is a block's input, as a transcoder reads it, and cannot be edited",
}
_EXAMPLES = (
    "Write 'resid6' for the stream that enters block 6, 'attn6' or 'mlp6' for what its attention or MLP writes, "
    "or 'z6' for its heads' outputs."
)


def parse_site(text: object) -> Site:
    """Read one of our names for a site, a TransformerLens hook name or a sparsify module name."""
    if isinstance(text, ModuleOutput):
        return text
    name = str(text).strip().lower() if isinstance(text, str | Site) else ""
    for pattern, kind in _OUTPUTS:
        if match := re.fullmatch(pattern, name):
            return ModuleOutput(kind, int(match[1]))
    for pattern, kind, shift in _NAMES:
        if match := re.fullmatch(pattern, name):
            return Site(kind, int(match[1]) + shift)
    cause = next((why for word, why in _REFUSED.items() if re.search(word, name)), "is not a site's name")
    raise ClaimError(f"{brief(text)} {cause}. {_EXAMPLES}")
