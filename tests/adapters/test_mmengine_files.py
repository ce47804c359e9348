import os

import numpy as np
import pytest
import torch

from detector_ood import OODError
from detector_ood_adapters.mmengine_files import read_weights
from tests.support import framework

mmengine = framework("mmengine")
for part in ("model", "runner"):
    framework(f"mmengine.{part}")


class Line(mmengine.model.BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, x, mode):
        return {"loss": self.layer(x).square().mean()}


class Points(torch.utils.data.Dataset):
    metainfo = {"classes": ("cat", "dog"), "weights": np.ones(2), "best": np.float32(0.5)}  # noqa: RUF012

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": torch.ones(2)}


def test_what_training_wrote_opens(tmp_path):
    runner = mmengine.runner.Runner(
        Line(),
        str(tmp_path),
        torch.utils.data.DataLoader(Points(), 2),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        param_scheduler={"type": "MultiStepLR", "milestones": [1]},
        log_level="ERROR",
    )
    model = runner.train()
    stored = read_weights(tmp_path / "epoch_1.pth")
    torch.testing.assert_close(stored["state_dict"], model.state_dict())
    assert stored["meta"]["dataset_meta"]["classes"] == ("cat", "dog")


def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "meta": Code()}, tmp_path / "weights.pth")
    with pytest.raises(OODError, match="mkdir"):
        read_weights(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()
