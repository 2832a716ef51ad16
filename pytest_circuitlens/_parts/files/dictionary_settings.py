"""Interpreting a dictionary's cfg.json: what the dictionary computes, and which settings are not supported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._errors import ClaimError, brief

CONFIG = "cfg.json"
# Each architecture with its per-feature parameters. `_engines/coder.py` implements each of them.
ARCHITECTURES = {
    "standard": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
    "topk": ("b_enc",),
    "groupmax": ("b_enc",),
}
# Per-feature factors before decoding, in old SAELens.
SCALES = ("scaling_factor", "finetuning_scaling_factor")
_TRANSCODER = "it is a transcoder, which reads one site and writes another"
_SKIP = "it has a skip connection, so its output is not a sum of features"
# For each setting, the values that are supported, and why the others are not.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "transcode": ((False,), _TRANSCODER),
    "hook_name_out": ((), _TRANSCODER),
    "skip_connection": ((False,), _SKIP),
    "signed": ((False,), "its features are chosen by their absolute size"),
    "hook_head_index": ((), "it reads a single head"),
    "hook_point_head_index": ((), "it reads a single head"),
    "normalize_activations": (
        ("none", False, "expected_average_only_in", True),
        "it rescales its input, so a feature has no fixed direction",
    ),
}
# The settings of SAELens 6 and sparsify that are supported, or that only matter in training.
_KNOWN = {
    *_LIMITS, "d_in", "d_sae", "dtype", "device", "architecture", "metadata", "apply_b_dec_to_input", "k",
    "reshape_activations", "rescale_acts_by_decoder_norm", "decoder_init_norm", "l1_coefficient", "lp_norm",
    "l1_warm_up_steps", "l0_coefficient", "l0_warm_up_steps", "target_l0", "use_sparse_activations",
    "aux_loss_coefficient", "pre_act_loss_coefficient", "topk_threshold_lr", "activation", "expansion_factor",
    "normalize_decoder", "num_latents", "multi_topk",
}  # fmt: skip
_OTHER_WAYS = "Load it with Dictionary.from_pretrained(release, sae_id), or wrap its own library's object."


class Design(NamedTuple):
    """The architecture and sizes of a dictionary: all that is needed to run its weights."""

    architecture: str
    width: int
    size: int
    k: int | None  # for TopK, how many features are active at a token
    shifts_input: bool  # b_dec is subtracted before encoding
    rescaled: bool  # activations are scaled by the norms of the decoder's rows
    sparsify: bool  # saved by sparsify, whose encoder is [size, width] and has other names
    scale: float = 1.0  # the factor on its input in training, if not yet folded into the weights

    @property
    def file(self) -> str:
        return "sae.safetensors" if self.sparsify else "sae_weights.safetensors"

    def shapes(self) -> dict[str, list[int]]:
        decoder = {"W_dec": [self.size, self.width], "b_dec": [self.width]}
        if self.sparsify:
            return decoder | {"encoder.weight": [self.size, self.width], "encoder.bias": [self.size]}
        vectors = {name: [self.size] for name in ARCHITECTURES[self.architecture]}
        return decoder | {"W_enc": [self.width, self.size]} | vectors


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `metadata`, where SAELens 6 keeps the settings about the model, into the other settings."""
    metadata = config.get("metadata")
    return {**config, **(metadata if isinstance(metadata, Mapping) else {})}


def check_known(config: Mapping[str, Any], place: object) -> None:
    """Refuse a setting that is not known here, since it may change what the dictionary computes.

    Files from before SAELens 6 are exempt. They hold many training settings, and no new ones can appear in them.
    """
    is_current = "metadata" in config or "d_sae" not in config
    unknown = [key for key in config if is_current and key not in _KNOWN and not key.startswith("jumprelu_")]
    if isinstance(options := config.get("activation_fn_kwargs"), Mapping):
        unknown += options.keys() - {"k", "signed"}
    if unknown and "transcoder" not in str(config.get("architecture")):
        raise ClaimError(
            f"The dictionary {place} has the setting {brief(unknown[0])}, which may change what it computes and is "
            f"not known here. {_OTHER_WAYS}"
        )


def check_settings(settings: Mapping[str, Any], place: object, *, scale_is_known: bool = False) -> None:
    options = settings.get("activation_fn_kwargs")
    settings = {**settings, **(options if isinstance(options, Mapping) else {})}
    for key, (supported, cause) in _LIMITS.items():
        if settings.get(key) is not None and settings[key] not in supported:
            raise ClaimError(
                f"Cannot use the dictionary {place}: {cause} ({key} is {brief(settings[key])}). Use one that "
                "reconstructs a whole site as a sum of features."
            )
    if is_scaled(settings) and not scale_is_known:
        raise ClaimError(
            f"The dictionary {place} was trained on scaled activations, and the factor is neither in its weights nor "
            "in an activation_scaler.json that was read. Dictionary.load reads that file, and "
            "Dictionary.from_pretrained knows the factor of a release in SAELens's list. Otherwise call SAELens's "
            "fold_activation_norm_scaling_factor and save it again."
        )


def check_size(width: int, size: int, place: object) -> None:
    import psutil

    needed, limit = 2 * 4 * width * size, psutil.virtual_memory().total // 2
    if needed > limit:
        raise ClaimError(
            f"The dictionary {place} takes {needed / 1e9:,.1f} GB, and the limit is half of this machine's memory, "
            f"{limit / 1e9:,.1f} GB. Use one with fewer features."
        )


def is_scaled(settings: Mapping[str, Any]) -> bool:
    """Whether the input must be scaled. SAELens sets this to "none" once the factor is folded into the weights."""
    return settings.get("normalize_activations") in ("expected_average_only_in", True)


def processing(settings: Mapping[str, Any], name: str) -> bool:
    """Whether the dictionary was trained on a model with this TransformerLens weight-processing option."""
    options = settings.get("model_from_pretrained_kwargs")
    return bool({**settings, **(options if isinstance(options, Mapping) else {})}.get(name))


def require_stated_centring(settings: Mapping[str, Any], place: object) -> None:
    """Refuse a file from an old SAELens, which centred some models' residual streams without recording it."""
    version = str(settings.get("sae_lens_training_version") or settings.get("sae_lens_version") or "0")
    is_stated = settings.keys() & {"metadata", "model_from_pretrained_kwargs", "center_writing_weights"}
    if not is_stated and version.partition(".")[0] in ("0", "1", "2", "3"):
        raise ClaimError(
            f"The {CONFIG} of {place} is too old to say whether it was trained on a centred stream. Load a published "
            "one with Dictionary.from_pretrained(release, sae_id). Otherwise give centred=True if it was trained on "
            "TransformerLens's processed weights of a model with LayerNorm, such as GPT-2, and centred=False if not."
        )


def design_of(settings: Mapping[str, Any], place: object) -> Design:
    def count(key: str, value: Any, limit: float = float("inf")) -> int:
        if type(value) is not int or not 0 < value <= limit:
            bound = f" to {limit}" if limit < float("inf") else ""
            raise ClaimError(
                f"The dictionary {place} has {key} = {brief(value)} in {CONFIG}, where a whole number from "
                f"1{bound} belongs. Give a folder that SAELens or sparsify wrote."
            )
        return value

    def flag(key: str, default: bool) -> bool:
        if not isinstance(value := settings.get(key, default), bool):
            raise ClaimError(
                f"The dictionary {place} has {key} = {brief(value)} in {CONFIG}. Write true or false."
            )
        return value

    width, k = count("d_in", settings.get("d_in")), settings.get("k")
    sparsify = "d_sae" not in settings and ("num_latents" in settings or "expansion_factor" in settings)
    if sparsify:
        architecture, known = settings.get("activation", "topk"), ["topk", "groupmax"]
        size = settings.get("num_latents") or width * count(
            "expansion_factor", settings.get("expansion_factor")
        )
    else:
        architecture, known = settings.get("architecture", "standard"), [*ARCHITECTURES.keys() - {"groupmax"}]
        size = settings.get("d_sae")
        # Before version 6, TopK was an activation function of the standard architecture.
        activation = settings.get("activation_fn_str", settings.get("activation_fn")) or "relu"
        if activation != "relu" and architecture != activation:
            architecture = activation if architecture == "standard" else f"{architecture} with {activation}"
        if isinstance(options := settings.get("activation_fn_kwargs"), Mapping):
            k = options.get("k", k)
    if architecture not in known:
        cause = _TRANSCODER if "transcoder" in str(architecture) else "its architecture is not supported"
        raise ClaimError(
            f"Cannot use the dictionary {place}: {cause} ({brief(architecture)}). The supported ones are "
            f"{', '.join(sorted(known))}. Save a BatchTopK with save_inference_model; wrap another autoencoder "
            "as Dictionary(sae, site=...)."
        )
    size = count("num_latents" if sparsify else "d_sae", size)
    k = count("k", k, size) if architecture in ("topk", "groupmax") else None
    if architecture == "groupmax" and k and size % k:
        raise ClaimError(
            f"The dictionary {place} cannot split {size} features into {k} groups. Correct its k."
        )
    check_size(width, size, place)
    rescaled = architecture == "topk" and flag("rescale_acts_by_decoder_norm", False)
    return Design(architecture, width, size, k, flag("apply_b_dec_to_input", True), rescaled, sparsify)
