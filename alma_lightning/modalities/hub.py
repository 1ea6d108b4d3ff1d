"""Networks of the transformers library, from the Hugging Face hub or a folder. None may bring code of its own."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alma_lightning.errors import InputError, plain, quote, require, require_extra, require_trust, some

# Other architectures can hold a second config, or a backbone to fetch.
_LISTED = (
    r"(distil|modern|mobile|camem|al)?bert|(xlm-)?roberta|deberta(-v2)?|mpnet|electra|gpt2|llama|qwen[23]|(u?m)?t5"
    r"|dinov2(_with_registers)?|dinov3_vit|vit|deit|beit|swin(v2)?|convnext(v2)?|resnet|(clip|siglip)_vision_model"
)
_CAUSES = {
    401: "the hub has no public model of that name. Check it, or log in for a private one",
    403: "the hub refuses it. Check its name, and your access to it",
    404: "the hub lacks the model, that revision or one of its files. Check them",
}


def library() -> Any:
    transformers = require_extra("transformers", "text")
    transformers.logging.set_verbosity_error()  # `fetch` checks what its warnings are about
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Whatever keeps a model from loading becomes one line with its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client and the files' readers share no base class
        raise InputError(f"Cannot load the model {quote(name)}: {_cause(error)}.") from error


@contextmanager
def for_modality(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        said = str(error)
        raise InputError(f"Modality {quote(name)}: {said[0].lower()}{said[1:]}") from error


def require_findable(name: str) -> None:
    is_a_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    require(is_a_hub_name or Path(name).is_dir(), f"Cannot load the model {quote(name)}: there is no such folder.")


def fetch(name: str, revision: str | None, reads: str, pretrained: bool = True) -> tuple[Any, bool]:
    """The part of a model that `reads` text or vision, and whether the weights of any pooler came with it."""
    require_findable(name)
    transformers = library()
    with fetching(name):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
        is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        custom_classes = settings.get("auto_map", {})
        needs_code = "AutoModel" in custom_classes or (custom_classes and not is_known)
        remedy = "Choose another, or wrap it as your own `encoder`."
        require(not needs_code, f"The model {quote(name)} needs code of its own, which ALMA does not run. {remedy}")
        require(is_known, f"{quote(name)} has no config.json of a model that transformers knows. {remedy}")
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        config = getattr(config, f"{reads}_config", config)
        network, missing = _loaded(name, revision, config) if pretrained else (_built(config), [])
    is_suited = network.main_input_name == {"text": "input_ids", "vision": "pixel_values"}[reads]
    require(is_suited, f"The model {quote(name)} is no {reads} model. Choose another.")
    if needed := sorted(key for key in missing if not key.startswith("pooler.")):
        found = f"The model {quote(name)} lacks weights that fit {some(needed, 2)}"
        raise InputError(f"{found}, which would be left random. Save it whole, or choose another.")
    return network.float(), not missing


def read_settings(name: str, revision: str | None, file: str) -> Any:
    """A JSON file of a model that has been fetched, or None if it has none."""
    try:
        path = library().utils.cached_file(name, file, revision=revision)
    except OSError:
        return None
    if path is None:
        return None
    with fetching(name):
        return json.loads(Path(path).read_bytes())


def describe(network: Any) -> str:
    return network.config.to_json_string(use_diff=False)


def require_listed(described: str) -> None:
    architecture = json.loads(described)["model_type"]
    require_trust(re.fullmatch(_LISTED, architecture), f"a pretrained model of the type {quote(architecture)}")


def rebuild(described: str) -> Any:
    settings = json.loads(described)
    naming_code = [name for name in settings if name == "auto_map" or "implementation" in name or name[0] == "_"]
    safe = {name: value for name, value in settings.items() if name not in naming_code}
    return _built(library().AutoConfig.for_model(**safe)).float()


def _class_for(config: Any) -> Any:
    """T5's whole model would want a text to decode."""
    transformers = library()
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel


def _built(config: Any) -> Any:
    return _class_for(config).from_config(config, trust_remote_code=False)


def _loaded(name: str, revision: str | None, config: Any) -> tuple[Any, list[str]]:
    """The network, and the names of the weights that were not found for it."""
    settings = {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    network, report = _class_for(config).from_pretrained(name, revision=revision, config=config, **settings)
    return network, [*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])]


def _cause(error: BaseException) -> str:
    chain = [error]
    while earlier := chain[-1].__cause__:
        chain.append(earlier)
    for link in chain:
        if cause := _CAUSES.get(getattr(getattr(link, "response", None), "status_code", 0)):
            return cause
    if any(type(link).__name__ in ("LocalEntryNotFoundError", "OfflineModeIsEnabled") for link in chain):
        return "it is not in the cache, and the hub cannot be reached. Run `alma prepare` where there is a network"
    return plain(str(error).partition("\n")[0] or type(error).__name__)[:200].rstrip(".")
