"""A vision model of the transformers library, as a backbone that gives one embedding for each image."""

from typing import Any

from torch import Tensor, nn

from alma_lightning.modalities import hub


class VisionModel(nn.Module):
    def __init__(self, network: Any, pools: bool) -> None:
        super().__init__()
        self.network = network
        if not pools:  # as in a ViT that was trained to classify by its first token
            network.pooler = None

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(pixel_values=images)
        pooled = outputs.get("pooler_output")
        return outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def fetch_vision_model(name: str, revision: str | None, pretrained: bool) -> tuple[VisionModel, dict[str, Any], int]:
    """The model, its design, and the side of the images that it was made for."""
    network, pools = hub.fetch(name, revision, "vision", pretrained)
    with hub.fetching(name):
        processor = hub.library().AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
    design = {"config": hub.describe(network), "pools": pools, "mean": [0.0] * 3, "std": [1.0] * 3}
    if processor.do_normalize:
        design |= {"mean": list(processor.image_mean), "std": list(processor.image_std)}
    return VisionModel(network, pools), design, getattr(network.config, "image_size", 224)


def rebuild_vision_model(design: dict[str, Any]) -> VisionModel:
    return VisionModel(hub.rebuild(design["config"]), design["pools"])
