"""What released versions wrote opens whole, and scores as it did."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from detector_ood import OODHead, Records, fit_ood, wrap_with_ood
from tests.support import framework

RELEASES = ["f4bd249"]


@pytest.fixture(params=RELEASES)
def release(request, shared):
    return shared / "released" / request.param


@pytest.mark.parametrize("recipe", ["paper", "default", "encoder"])
def test_a_checkpoint_scores_as_it_did_also_when_saved_again(release, recipe, aquarium, tmp_path):
    records, expected = Records.load(release / "records"), load_file(release / "expected.safetensors")
    old = OODHead.load(path := release / f"{recipe}.safetensors")
    old.save(tmp_path / "again.safetensors")
    with safe_open(path, "pt") as file:
        stored, images = json.loads(file.metadata()["detector_ood"]), file.get_tensor("fit_images")
    for head in (old, OODHead.load(tmp_path / "again.safetensors")):
        scores = head(records.views, records.labels)
        torch.testing.assert_close(scores.log_likelihood, expected[f"{recipe}.log_likelihood"], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(scores.p_value, expected[f"{recipe}.p_value"], rtol=0, atol=0.01)
        assert (head.info.class_names, head.info.boxes_per_class) == (stored["class_names"], stored["boxes_per_class"])
        assert torch.equal(head.fit_images, images)
    if recipe == "encoder":
        framework("transformers")
    with torch.no_grad():
        [found] = wrap_with_ood(aquarium[0], old)([torch.rand(3, 96, 128)])
    assert found["is_ood"].shape == found["scores"].shape


def test_records_open_whole_and_can_be_fitted_on(release):
    records, shards = Records.load(release / "records"), list(map(load_file, sorted(release.glob("records/shard-*"))))
    for key in shards[0].keys() - {"image"}:
        ours = records.views[key.removeprefix("views.")] if key.startswith("views.") else getattr(records, key)
        np.testing.assert_array_equal(ours, torch.cat([shard[key] for shard in shards]))
    assert sum(fit_ood(release / "records").info.boxes_per_class) == records.counts()["correct"]
