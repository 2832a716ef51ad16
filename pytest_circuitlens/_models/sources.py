"""Source: a model's or an adapter's files, in a folder or on the hub. Their own code is never run."""

from __future__ import annotations

import json
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._errors import ClaimError, ModelUnavailable, gist, short_name
from .._hub import HubName
from .._machine import free_memory

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_OTHER_PURPOSES = re.compile(
    r"For(MaskedLM|\w*Classification|QuestionAnswering\w*|MultipleChoice|PreTraining|NextSentencePrediction)$"
)


def commit_of(name: str) -> str:
    """The commit that `name` or `name@revision` stands for on the hub."""
    repository, _, revision = name.partition("@")
    with explained(name):
        from huggingface_hub import errors, hf_hub_download

        try:
            config = hf_hub_download(repository, CONFIG, revision=revision or None)
        except errors.EntryNotFoundError:
            config = hf_hub_download(repository, ADAPTER_CONFIG, revision=revision or None)
    return Path(config).parent.name


@dataclass(frozen=True)
class Source:
    name: str  # without a revision
    revision: str | None  # the commit; None for a folder
    base: Source | None = None  # if this is an adapter, the model that it goes on

    @classmethod
    def find(cls, given: str | os.PathLike[str], commit: Callable[[str], str] = commit_of) -> Source:
        source = cls._locate(given, commit)
        if not source._is_adapter():
            return source
        with explained(source.name):
            base = cls._locate(_base_of(source.files(), source.name), commit)
        if base._is_adapter():
            raise ModelUnavailable(
                f"The adapter {source.name} goes on {base.name}, which is an adapter too. Merge that into its "
                "model, or correct base_model_name_or_path."
            )
        return replace(source, base=base)

    @classmethod
    def _locate(cls, given: str | os.PathLike[str], commit: Callable[[str], str]) -> Source:
        text = os.fspath(given)
        folder = Path(text).expanduser()
        is_here = not isinstance(given, HubName) and os.path.isdir(folder)
        if is_here and any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
            return cls(str(folder.resolve()), None)
        # A folder of claims may share its name with a model on the hub; a folder of weights does not.
        has_weights = is_here and any(
            any(folder.glob(p)) for p in ("*model*.safetensors", "*.bin", f"*/*{CONFIG}")
        )
        if has_weights or not isinstance(given, str) or text.startswith((".", "/", "~")) or not text:
            cause = (
                f"it has no {CONFIG} or {ADAPTER_CONFIG}" if is_here else f"no such folder, so no {CONFIG}"
            )
            raise ModelUnavailable(
                f"There is no model in {text!r}: {cause}. Give a folder that save_pretrained wrote."
            )
        return cls(text.partition("@")[0], commit(text))

    def _is_adapter(self) -> bool:
        """Where a folder has a model's weights too, transformers itself puts the adapter on them."""
        folder = self.files()
        return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors"))

    @property
    def folders(self) -> list[str]:
        """Those of its files that may change at any time."""
        return [source.name for source in (self, self.base) if source and not source.revision]

    @property
    def commits(self) -> list[str]:
        return [f"{s.name}@{s.revision}" for s in (self, self.base) if s and s.revision]

    def config(self) -> Any:
        if self.base:
            from .adapters import saved_vocabulary

            config = self.base.config()
            with explained(self.name):  # training may have added tokens, or dropped padding
                size = saved_vocabulary(self.files("adapter_model.safetensors", enough=(ADAPTER_CONFIG,)))
            config.get_text_config().vocab_size = size or config.get_text_config().vocab_size
            return config
        with explained(self.name):
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(self.files(), trust_remote_code=False)
        require_language_model(
            config, (config.architectures or [config.model_type])[0], short_name(self.name)
        )
        return config

    def notice(self, device: str) -> str:
        """What to tell someone who is about to wait for `load`."""
        here = any(file.suffix in (".safetensors", ".bin") for file in (self.base or self).files().iterdir())
        return f"{'Loading' if here else 'Downloading and loading'} {short_name(self.name)!r} on {device}"

    def load(self, device: str, dtype: str, *, pickles: bool = False) -> Any:
        """The Hugging Face model. `pickles` allows PyTorch's own weight files where there are no safetensors."""
        with explained(self.name):
            model = (self.base or self)._weights(device, dtype, pickles)
            if self.base:
                from .adapters import with_adapter

                folder = self.files("adapter_model.safetensors", *["adapter_model.bin"] * pickles)
                model = with_adapter(model, folder, self.config(), self.name, pickles=pickles)
            # The tensors map the file, so that writing to it would change them.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.to(device, copy=True)
            return model.eval()

    def files(self, *patterns: str, enough: tuple[str, ...] = ()) -> Path:
        """The model's folder, with these files fetched. Loading from it never meets a namesake.

        Offline, what is cached will do if it has one of the files that are `enough`.
        """
        if self.revision is None:
            return Path(self.name)
        from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

        cached = (
            try_to_load_from_cache(self.name, n, revision=self.revision) for n in (CONFIG, ADAPTER_CONFIG)
        )
        folder = Path(next(path for path in cached if isinstance(path, str))).parent
        try:
            if patterns:
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns), ignore_patterns="*/*"
                )
        except errors.LocalEntryNotFoundError:
            if not any(any(folder.glob(pattern)) for pattern in enough or patterns):
                raise
        return folder

    def tokenizer(self) -> Any:
        with explained(self.name):
            from transformers import AutoTokenizer

            patterns = (
                "tokenizer*.json",
                "*tokens*.json",
                "vocab.*",
                "merges.txt",
                "*.model",
                "chat_template.*",
            )
            folder = self.files(*patterns, enough=(*TOKENIZER_FILES[:3], ADAPTER_CONFIG))
            if any((folder / name).exists() for name in TOKENIZER_FILES):
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return self.base.tokenizer() if self.base else None

    def _weights(self, device: str, dtype: str, pickles: bool) -> Any:
        import torch
        from transformers import AutoModelForCausalLM

        config = self.config()
        _check_memory(config, self.name, device, getattr(torch, dtype).itemsize)
        folder = self.files("model*.safetensors*", enough=("*.safetensors", "*.bin"))
        if pickles and not any(folder.glob("*.safetensors")):
            self.files("pytorch_model*.bin*")
        elif not pickles:
            _check_plain_weights(folder, config, self.name)
        if (folder / ADAPTER_CONFIG).is_file():
            from .adapters import check_adapter

            check_adapter(folder, self.name, pickles=pickles)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            trust_remote_code=False,
            use_safetensors=None if pickles else True,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            # transformers would fill them with random numbers.
            raise ModelUnavailable(
                f"The model {self.name} lacks weights such as {min(report['missing_keys'])}. Save it again, whole."
            )
        return model


def require_language_model(config: Any, architecture: str, name: str) -> None:
    """Refuse by its class a model that predicts no next token."""
    if getattr(config, "is_encoder_decoder", False):
        what = f"an encoder-decoder ({architecture})"
    elif _OTHER_PURPOSES.search(architecture):
        what = f"a {architecture}"
    else:
        return
    raise ModelUnavailable(
        f"{name} is {what}, not a causal language model, and a claim scores the next token. "
        "Use a model that was made for AutoModelForCausalLM."
    )


def _base_of(folder: Path, name: str) -> str | Path:
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if not (base := settings.get("base_model_name_or_path")):
        raise ModelUnavailable(
            f"The adapter {name} does not say which model it goes on. Set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}, or give the claim the PeftModel."
        )
    # A relative path was written from where the training ran, which is often the folder above.
    for place in (Path(base), folder.parent / base):
        if (place / CONFIG).is_file():
            return place
    return f"{base}@{settings['revision']}" if settings.get("revision") else base


def _check_plain_weights(folder: Path, config: Any, name: str) -> None:
    """Refuse whatever would make transformers read more than the folder's own safetensors."""
    index = folder / "model.safetensors.index.json"
    files = (
        set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    plain = all(
        Path(file).name == file and file.endswith(".safetensors") and (folder / file).exists()
        for file in files
    )
    redirected = any(getattr(config, key, None) for key in ("transformers_weights", "quantization_config"))
    if not plain or redirected:
        raise ModelUnavailable(
            f"The model {name} has no plain safetensors weights, and only those are loaded by name. If you "
            "trust it, load it with transformers, and save it again with save_pretrained or give the claim "
            "that model."
        )


def _check_memory(config: Any, name: str, device: str, itemsize: int) -> None:
    """Refuse at once a model that would otherwise get the process killed."""
    from .._modules.alterations import skeleton

    needed, free = skeleton(config).num_parameters() * itemsize, free_memory(device)
    if needed > free:
        raise ModelUnavailable(
            f"The model {name} needs {needed / 1e9:.1f} GB of memory, and {device} has {free / 1e9:.1f} GB "
            "free. Free some, or use --circuit-dtype bfloat16, another --circuit-device or a smaller model."
        )


@contextmanager
def explained(name: str, refusal: Callable[[str], ClaimError] | None = None) -> Iterator[None]:
    """Turn whatever the libraries raise while loading into one message, and hold back their logging."""
    from transformers.utils import logging as transformers_logging

    bars, level = transformers_logging.is_progress_bar_enabled(), logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"):
        logging.disable(logging.WARNING)
        transformers_logging.disable_progress_bar()
        try:
            yield
        except ClaimError:
            raise
        except Exception as error:
            if refusal:
                raise refusal(gist(error)) from None
            if "trust_remote_code" in str(error):  # transformers would advise running it
                raise ModelUnavailable(
                    f"Cannot load the model {name!r}: it needs code from its own files, which is never run here."
                ) from None
            raise ModelUnavailable(
                f"Cannot load the model {name!r}: {gist(error)} {_advice(error)}"
            ) from None
        finally:
            logging.disable(level)
            if bars:
                transformers_logging.enable_progress_bar()


def _advice(error: Exception) -> str:
    from huggingface_hub import errors

    advice: list[tuple[Any, str]] = [
        (errors.GatedRepoError, "Accept its terms on the hub, and run `hf auth login`."),
        (errors.RevisionNotFoundError, "Check the revision after the '@'."),
        (
            errors.RemoteEntryNotFoundError,
            "That repository holds no transformers model or adapter. Check its name.",
        ),
        (
            (errors.RepositoryNotFoundError, errors.HFValidationError),
            "It is neither a folder here nor on the hub. Check its name; a private model needs `hf auth login`.",
        ),
        (
            (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, ConnectionError, TimeoutError),
            "It is not a folder here, and not yet downloaded. Check its name, and that the network is up.",
        ),
        (MemoryError, "Free some memory, or use --circuit-dtype bfloat16."),
    ]
    otherwise = "Check that its files are whole, and that this version of transformers opens them."
    return next((text for kinds, text in advice if isinstance(error, kinds)), otherwise)
