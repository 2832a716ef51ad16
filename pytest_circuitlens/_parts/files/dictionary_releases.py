"""Loading published dictionaries through SAELens, which knows each release's layout, scale and centring."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from ..._errors import ClaimError, brief, gist
from .dictionary_settings import check_settings, check_size, flatten

# Several SAELens loaders call torch.load. These variables make it read only tensors, and run no code.
_NO_PICKLES = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


def load_release(release: str, sae_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionary's settings and tensors, with the release's scaling factor folded into the weights."""
    if not isinstance(release, str) or not isinstance(sae_id, str):
        raise ClaimError(
            f"A release and an id are text, as in SAELens's list, not {brief((release, sae_id))}."
        )
    if find_spec("sae_lens") is None:
        raise ClaimError(
            "Dictionary.from_pretrained needs the sae-lens package. Install this package's extra [sae]."
        )
    with _loading(place := f"{release}/{sae_id}"):
        from sae_lens import SAE
        from sae_lens.loading.pretrained_sae_loaders import load_sae_config_from_huggingface

        # Check the settings before downloading the weights. SAELens folds the scale in afterwards.
        stated = flatten(load_sae_config_from_huggingface(release, sae_id))
        check_settings(stated, place, scale_is_known=True)
        check_size(stated["d_in"], stated["d_sae"], place)
        sae = SAE.from_pretrained(release, sae_id)
    return flatten(sae.cfg.to_dict()), dict(sae.state_dict())


@contextmanager
def _loading(place: str) -> Iterator[None]:
    try:
        with patch.dict(os.environ, _NO_PICKLES), warnings.catch_warnings(action="ignore"):
            yield
    except ClaimError:
        raise
    except Exception as error:
        raise ClaimError(
            f"SAELens cannot load the dictionary {place}: {gist(error)} Check the release and the id against its list "
            "of pretrained SAEs, and that the network is up. A pickle of more than tensors is never opened."
        ) from None
