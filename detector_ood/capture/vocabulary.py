"""The words that a vision-language model weighs a class's name against."""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from detector_ood.capture.encoder import quickest_dtype
from detector_ood.capture.hub import from_hub
from detector_ood.core.errors import require
from detector_ood.core.files import write_whole
from detector_ood.core.names import name_key
from detector_ood.core.recipe import EncoderSpec
from detector_ood.core.vocabulary import Vocabulary

_PROMPT = "a photo of a {}."
_BATCH = 32


def everyday_names() -> list[str]:
    text = (files("detector_ood_configs") / "vocabulary.txt").read_text(encoding="utf-8")
    return list(dict.fromkeys(filter(None, map(name_key, re.split("[,\n]", re.sub("#.*", "", text))))))


def vocabulary_for(spec: EncoderSpec, class_names: Sequence[str]) -> Vocabulary:
    everyday, own = everyday_names(), list(map(name_key, class_names))
    others = [name for name in dict.fromkeys(own) if name not in everyday]
    embedded = [_embedded(spec, names) for names in (everyday, others) if names]
    names, vectors = everyday + others, torch.cat([each["vectors"] for each in embedded])
    return Vocabulary(
        names, vectors, embedded[0]["sharpness"].item(), torch.tensor(list(map(names.index, own))), len(everyday)
    )


def _embedded(spec: EncoderSpec, names: list[str]) -> dict[str, Tensor]:
    """The everyday words take most of a minute on a processor, so the result is kept in torch's cache folder."""
    prompts = list(map(_PROMPT.format, names))
    key = xxhash.xxh3_128_hexdigest(repr((spec.name, spec.revision, prompts)).encode(errors="replace"))
    path = Path(torch.hub.get_dir(), "detector_ood", f"{key}.safetensors")
    with suppress(OSError, SafetensorError):
        return load_file(path)
    require("sentencepiece", extra="transformers")
    model, tokenizer = (from_hub(kind, spec.name, spec.revision) for kind in ("AutoModel", "AutoTokenizer"))
    sharpness, vectors = model.logit_scale.detach().exp(), []
    model.to(quickest_dtype(torch.device("cpu")))
    for start in tqdm(range(0, len(prompts), _BATCH), "Reading the vocabulary", leave=False, disable=None):
        tokens = tokenizer(prompts[start : start + _BATCH], padding="max_length", truncation=True, return_tensors="pt")
        with torch.no_grad():
            vectors.append(model.get_text_features(**tokens).pooler_output.float())
    result = {"vectors": normalize(torch.cat(vectors)), "sharpness": sharpness}
    if spec.revision:  # a local folder has none, and may change
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_whole(path, save(result))
    return result
