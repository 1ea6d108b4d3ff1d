"""A pretrained transformer that embeds text. A checkpoint holds it whole, so deciding needs no network."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from alma_lightning.errors import quote, require, require_extra
from alma_lightning.modalities import hub

_MOST_TOKENS = 256
_BATCH = 32


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


# From the last layer (texts, tokens, width) and a mask (texts, tokens, 1), under sentence-transformers' names.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len": lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted(states, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda states, mask: _weighted(states, mask & (mask.flip(1).cumsum(1).flip(1) == 1)),
}


class LanguageModel(nn.Module):
    def __init__(self, network: Any, tokenizer: Any, habits: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.tokenizer, self.habits = network, tokenizer, habits
        self.width = network.config.hidden_size * len(habits["pooling"])
        tokenizer.no_padding()
        tokenizer.enable_truncation(min(_MOST_TOKENS, getattr(network.config, "max_position_embeddings", 512) - 2))

    @classmethod
    def fetch(cls, name: str, revision: str | None) -> Self:
        network, _ = hub.fetch(name, revision, "text")
        with hub.fetching(name):
            tokenizer = hub.library().AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
            # Without its files, the library makes up a tokenizer that knows no word.
            has_words = len(tokenizer) > len(tokenizer.all_special_ids)
            require(has_words, f"The model {quote(name)} has no tokenizer. Save that beside its weights.")
            return cls(network, tokenizer.backend_tokenizer, _habits(name, revision))

    def describe(self) -> dict[str, Any]:
        return {"config": hub.describe(self.network), "tokenizer": self.tokenizer.to_str(), "habits": self.habits}

    @classmethod
    def rebuild(cls, saved: dict[str, Any]) -> Self:
        tokenizer = require_extra("tokenizers", "text").Tokenizer.from_str(saved["tokenizer"])
        return cls(hub.rebuild(saved["config"]), tokenizer, saved["habits"])

    def forward(self, texts: list[str]) -> Tensor:
        """(texts, width) on the network's device."""
        encoded = self.tokenizer.encode_batch([self.habits["prompt"] + text for text in texts])
        order = torch.tensor([len(tokens.ids) for tokens in encoded]).argsort(stable=True)  # so that little is padding
        pooled = [self._pooled([encoded[row] for row in rows.tolist()]) for rows in order.split(_BATCH)]
        return torch.cat(pooled)[order.argsort()]

    def _pooled(self, encoded: list[Any]) -> Tensor:
        ids = nn.utils.rnn.pad_sequence([torch.tensor(tokens.ids or [0]) for tokens in encoded], batch_first=True)
        places, device = torch.arange(ids.shape[1]), self.network.device
        attended = places < torch.tensor([[len(tokens.ids) or 1] for tokens in encoded])
        counted = attended & (places >= torch.tensor([[self._first_counted(tokens)] for tokens in encoded]))
        states = self.network(input_ids=ids.to(device), attention_mask=attended.long().to(device)).last_hidden_state
        return torch.cat([_POOLINGS[way](states, counted[..., None].to(device)) for way in self.habits["pooling"]], 1)

    def _first_counted(self, encoded: Any) -> int:
        if self.habits["pools_prompt"] or not self.habits["prompt"]:
            return 0
        return next((place for place, (_, end) in enumerate(encoded.offsets) if end > len(self.habits["prompt"])), 0)


def _habits(name: str, revision: str | None) -> dict[str, Any]:
    """How its makers use it, as sentence-transformers records that. Else the mean over the tokens, and no prompt."""
    modules = hub.read_settings(name, revision, "modules.json") or []
    folder = next((module["path"] for module in modules if module["type"].endswith("Pooling")), "1_Pooling")
    pooling = hub.read_settings(name, revision, f"{folder}/config.json") or {}
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "_mode_" in key and on]
    ways = pooling.get("pooling_mode") or [way.removesuffix("_tokens").removesuffix("_token") for way in flagged]
    ways = [ways] if isinstance(ways, str) else ways or ["mean"]
    require(set(ways) <= set(_POOLINGS), f"The model {quote(name)} pools by {quote(ways)}, which ALMA lacks.")
    usage = hub.read_settings(name, revision, "config_sentence_transformers.json") or {}
    prompts = {task.lower(): words for task, words in (usage.get("prompts") or {}).items()}
    prompt = prompts.get("classification") or prompts.get(str(usage.get("default_prompt_name")).lower()) or ""
    return {"pooling": ways, "prompt": prompt, "pools_prompt": pooling.get("include_prompt", True)}
