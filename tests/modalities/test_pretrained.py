"""Models of the transformers library: tiny ones with random weights, and real ones from the hub."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from alma_lightning import InputError, Modality, load
from alma_lightning.modalities.kinds.image import ImageEncoder
from alma_lightning.modalities.kinds.text import TextEncoder
from alma_lightning.modalities.precision import plain_float32
from tests.datamodules.test_images import PHOTO, table  # noqa: F401
from tests.support import config, fit, refusal, source, specimens

WORDS = {"[UNK]": 0, "red": 1, "green": 2, "blue": 3, "query": 4}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
NOTE = {"name": "note", "cost": 1, "kind": "text", "columns": ["colour"], "options": {"model": "tiny"}}
TEXTS = pd.DataFrame({"colour": ["red green blue", "blue"]})


def save(network):
    tokenizer = Tokenizer(models.WordLevel(WORDS, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    network.save_pretrained("tiny")
    return network.eval()


def bert():
    return save(transformers.BertModel(transformers.BertConfig(vocab_size=5, max_position_embeddings=16, **SIZES)))


def amend(file, **settings):
    path = Path("tiny", file)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def embedded():
    return TextEncoder.fit(Modality(**NOTE), TEXTS)(TEXTS)


def by_hand(network, pool, *texts):
    states = [network(input_ids=torch.tensor([ids])).last_hidden_state[0] for ids in texts]
    return torch.layer_norm(torch.stack(list(map(pool, states))), (16,))


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("cls_token", lambda states: states[0]),
        ("mean_tokens", lambda states: states.mean(0)),
        ("max_tokens", lambda states: states.amax(0)),
        ("lasttoken", lambda states: states[-1]),
    ],
)
def test_a_text_model_pools_as_its_makers_do(mode, pool):
    network = bert()
    amend("1_Pooling/config.json", **{f"pooling_mode_{mode}": True})
    torch.testing.assert_close(embedded(), by_hand(network, pool, [1, 2, 3], [3]), atol=1e-4, rtol=0)


def test_its_prompt_comes_first():
    network = bert()
    amend("config_sentence_transformers.json", prompts={"query": "query "}, default_prompt_name="query")
    expected = by_hand(network, lambda states: states.mean(0), [4, 1, 2, 3], [4, 3])
    torch.testing.assert_close(embedded(), expected, atol=1e-4, rtol=0)


def test_t5_is_read_by_its_encoder():
    network = save(transformers.T5Model(transformers.T5Config(vocab_size=5, d_model=16, d_ff=16, num_layers=1)))
    expected = by_hand(network.encoder, lambda states: states.mean(0), [1, 2, 3], [3])
    torch.testing.assert_close(embedded(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"auto_map": {"AutoModel": "mine.Model"}}, "needs code of its own"),
        ({"num_hidden_layers": 2}, "lacks weights"),
        ({"model_type": "unheard-of"}, "a model that transformers knows"),
    ],
)
def test_a_model_that_cannot_serve_gets_its_true_cause(settings, cause):
    bert()
    amend("config.json", **settings)
    assert cause in refusal("fit", "--config", config(modalities=[NOTE]))


def test_a_model_that_is_not_cached_says_so_without_a_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for modality in (NOTE | {"options": {"model": "nobody/nothing"}}, PHOTO | {"backbone": "nobody/nothing"}):
        with pytest.raises(InputError, match="the hub cannot be reached"):
            (own := Modality(**modality)).encoder_class.fit(own, TEXTS)


def test_a_text_model_is_fine_tuned():
    before = bert().embeddings.word_embeddings.weight
    words = specimens(400).colour + " " + specimens(400, 1).colour
    cases = specimens(400).assign(colour=words, kind=[str(len(set(each.split()))) for each in words])
    tuned = NOTE | {"training": "finetune", "epochs": 8, "options": {"model": "tiny", "learning_rate": 0.01}}
    model = fit(source(cases, modalities=[tuned]))
    after = (loaded := load("out/alma.ckpt")).encoders[0].model.network.embeddings.word_embeddings.weight
    assert not after.equal(before) and model.metrics["stages"][0]["accuracy"] > 0.95
    assert loaded.decide(cases).equals(model.decide(cases))


def test_a_vision_model_in_a_folder_gives_its_own_embedding(table):  # noqa: F811
    network = transformers.Dinov2Model(transformers.Dinov2Config(image_size=32, patch_size=8, **SIZES)).eval()
    network.save_pretrained("tiny")
    transformers.BitImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained("tiny")
    model = fit(source(table, modalities=[PHOTO | {"backbone": "tiny"}]))
    images, loaded = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), load("out/alma.ckpt")
    expected = torch.layer_norm(network((images / 255 - 0.5) / 0.25).pooler_output, (16,))
    torch.testing.assert_close(loaded.encoders[0].embed(images), expected, atol=1e-4, rtol=0)
    assert loaded.decide(table).equals(model.decide(table))


@pytest.mark.slow
def test_dinov2_comes_from_the_hub_at_a_revision():
    dino = PHOTO | {"backbone": "facebook/dinov2-small", "size": 56}
    assert ImageEncoder.fit(Modality(**dino, options={"revision": "main"}), TEXTS).width == 384
    with pytest.raises(InputError, match="cannot load the model"):
        ImageEncoder.fit(Modality(**dino, options={"revision": "no-such-revision"}), TEXTS)


def test_features_are_made_in_full_precision_whatever_the_user_has_set():
    matmul, before = torch.backends.cuda.matmul, torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with plain_float32(torch.device("cpu")):
            assert {matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision} == {"ieee"}
        assert matmul.fp32_precision == "tf32" and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(before)
