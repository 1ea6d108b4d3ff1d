"""A pretrained transformer that embeds text. A checkpoint holds it whole, so deciding needs no network."""

import json
import re
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from alma_lightning.errors import InputError, quote, require_extra, require_trust

_MOST_TOKENS = 256
_BATCH = 32
# Other architectures can hold a second config, or a backbone to fetch.
_LISTED = r"(distil|modern|mobile|camem|al)?bert|(xlm-)?roberta|deberta(-v2)?|mpnet|electra|gpt2|llama|qwen[23]"


class LanguageModel(nn.Module):
    """The mean of the last layer over a text's tokens."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network, self.tokenizer = network.float().requires_grad_(False), tokenizer
        self.width = network.config.hidden_size
        tokenizer.no_padding()
        tokenizer.enable_truncation(min(_MOST_TOKENS, getattr(network.config, "max_position_embeddings", 512) - 2))

    @classmethod
    def fetch(cls, name: str, modality: str) -> Self:
        transformers = require_extra("transformers", "text")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
        except Exception as error:  # the hub's client and the file's readers share no base class
            remedy = "Check its name, and run `alma prepare` where there is a network."
            raise InputError(f"Modality {quote(modality)}: cannot load the model {quote(name)}. {remedy}") from error
        return cls(network, tokenizer)

    def describe(self) -> dict[str, str]:
        return {"config": self.network.config.to_json_string(use_diff=False), "tokenizer": self.tokenizer.to_str()}

    @staticmethod
    def require_listed(saved: dict[str, str]) -> None:
        architecture = json.loads(saved["config"])["model_type"]
        require_trust(re.fullmatch(_LISTED, architecture), f"a language model of the type {quote(architecture)}")

    @classmethod
    def rebuild(cls, saved: dict[str, str]) -> Self:
        transformers, tokenizers = require_extra("transformers", "text"), require_extra("tokenizers", "text")
        # These settings can name code to fetch.
        settings = json.loads(saved["config"]).items()
        safe = {name: value for name, value in settings if name != "auto_map" and "implementation" not in name}
        config = transformers.AutoConfig.for_model(**{name: own for name, own in safe.items() if name[0] != "_"})
        network = transformers.AutoModel.from_config(config, trust_remote_code=False)
        return cls(network, tokenizers.Tokenizer.from_str(saved["tokenizer"]))

    @torch.no_grad()
    def forward(self, texts: list[str]) -> Tensor:
        tokens = [torch.tensor(each.ids) for each in self.tokenizer.encode_batch(texts)]
        lengths, device = torch.tensor(list(map(len, tokens))), self.network.device
        embeddings = torch.zeros(len(texts), self.width)
        self.network.eval()
        for rows in lengths.argsort(stable=True).split(_BATCH):  # alike in length, so that little is padding
            ids = nn.utils.rnn.pad_sequence([tokens[row] for row in rows.tolist()], batch_first=True).to(device)
            mask = (torch.arange(ids.shape[1]) < lengths[rows, None]).to(device)
            with torch.autocast(device.type, enabled=False):
                states = self.network(input_ids=ids, attention_mask=mask.long()).last_hidden_state
            embeddings[rows] = ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()
        return layer_norm(embeddings, (self.width,))
