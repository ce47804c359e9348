"""The wrapper's promises. Subclass `Contract` as `TestSomething`, and supply the fixture `case`."""

import copy
import io
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest
import torch
from msgspec.structs import replace
from PIL.Image import Image, new
from torch import Tensor, nn

from detector_ood.api.extraction import describe
from detector_ood.api.head import OODHead
from detector_ood.api.wrap import wrap_with_ood
from detector_ood.capture.adapter import adapter_for
from detector_ood.capture.views import views_of
from detector_ood.core.detections import Detections
from detector_ood.core.errors import OODError
from detector_ood.core.recipe import Recipe
from detector_ood.core.scores import FIELDS
from detector_ood.core.views import SIZE, evidence
from detector_ood.testing.case import IMAGES, Case, Predictions

SPOT = (12, 16, 92, 112)


def detect(model: Any, images: Sequence[Image]) -> tuple[list[Detections], dict[str, Tensor]]:
    adapter = adapter_for(model)
    with torch.no_grad():
        found = adapter.checked(adapter.detect(images, adapter.views, 0.05))
    return found, views_of(found, [*adapter.views, SIZE])


def head_like(views: Mapping[str, Tensor]) -> OODHead:
    """A head that reads every view."""
    rows = torch.arange(48) % len(views["logits"])
    noisy = {name: view[rows] * (1 + 0.3 * torch.randn(48, view.shape[1])) for name, view in views.items()}
    recipe = Recipe(terms={name: {"gaussian": 1} for name in evidence(views)})
    head = OODHead.fit(noisy, torch.arange(48) % 2, torch.arange(48) // 24, recipe)
    head.info = replace(head.info, min_confidence=0.06)  # random weights give weak boxes
    return head


def network_input(run: Callable[[], object]) -> Tensor:
    """What the first convolution to run gets, at its last call: a warm-up may come before."""
    seen: list[Any] = []

    def watch(module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(module, nn.Conv2d) and (not seen or module is seen[0][0]):
            seen.append((module, args[0].clone()))

    with nn.modules.module.register_module_forward_pre_hook(watch):
        run()
    return seen[-1][1]


def assert_same_predictions(wrapped: Predictions, bare: Predictions) -> None:
    assert len(wrapped) == len(bare)
    for ours, theirs in zip(wrapped, bare, strict=True):
        assert ours.keys() == {*theirs, *FIELDS}
        for key, values in theirs.items():
            assert type(ours[key]) is torch.Tensor
            assert not vars(ours[key])
            torch.testing.assert_close(ours[key], values, rtol=0, atol=0, equal_nan=True)
        assert all(ours[field].shape == theirs["scores"].shape for field in FIELDS)
        assert ours["ood_log_likelihood"].isfinite().all()
        assert ours["ood_log_likelihood"].dtype == torch.float32
        assert torch.equal(ours["is_ood"], ours["ood_p_value"] <= 0.05)
        assert (ours["ood_p_value"][theirs["scores"] > 0.21] < 1).all()


class Contract:
    @pytest.fixture(scope="class")
    @staticmethod
    def built(case: Case) -> tuple[Any, OODHead]:
        torch.manual_seed(0)
        model = case.build()
        return model, head_like(detect(case.adapter(model), IMAGES)[1])

    @pytest.fixture
    def model(self, built: tuple[Any, OODHead]) -> Any:
        return built[0]

    @pytest.fixture
    def head(self, built: tuple[Any, OODHead]) -> OODHead:
        return built[1]

    def test_predictions_are_identical_and_each_box_has_the_score_of_its_views(
        self, case: Case, model: Any, head: OODHead
    ) -> None:
        wrapped = wrap_with_ood(case.adapter(model), head)
        for images in (IMAGES, IMAGES[1:]):
            output = case.predict(wrapped, images)
            assert_same_predictions(output, case.predict(model, images))
            assert all(len(each["scores"]) for each in output)
            found, views = detect(case.adapter(model), images)
            labels, scores = (torch.cat([getattr(each, name) for each in found]) for name in ("labels", "scores"))
            expected = head(views, labels).log_likelihood * (scores >= head.info.min_confidence)
            torch.testing.assert_close(
                torch.cat([each["ood_log_likelihood"] for each in output]), expected, rtol=1e-4, atol=1e-4
            )

    def test_logits_reproduce_the_confidence_in_a_batch(self, case: Case, model: Any) -> None:
        found, views = detect(case.adapter(model), IMAGES)
        labels, scores = (torch.cat([getattr(each, name) for each in found]) for name in ("labels", "scores"))
        own = case.confidence(views["logits"])[range(len(labels)), case.first_class + labels]
        if case.reproduces_confidence:
            torch.testing.assert_close(own, scores)
        else:
            assert (scores**2 <= own + 1e-6).all()

    @pytest.mark.parametrize("boost", [0, 40], ids=["plain", "saturated"])
    def test_views_are_the_boxes_own(self, case: Case, model: Any, head: OODHead, boost: float) -> None:
        model = case.copy(model)
        case.shift(model, case.first_class + 1, boost)
        [found], views = detect(case.adapter(model), IMAGES[:1])
        if boost:
            assert (case.confidence(views["logits"])[:, case.first_class + 1] == 1).sum() > 1, "there should be ties"
            assert_same_predictions(
                case.predict(wrap_with_ood(case.adapter(model), head), IMAGES[:1]), case.predict(model, IMAGES[:1])
            )
        [bare] = case.predict(model, IMAGES[:1])
        for row in (len(found) // 3, len(found) - 1):
            own = {name: view[row] for name, view in views.items()}
            torch.testing.assert_close(case.box_of(model, IMAGES[0], own, int(found.labels[row])), bare["boxes"][row])

    def test_fitting_feeds_the_network_the_pixels_that_use_does(self, case: Case, model: Any) -> None:
        for images in (IMAGES, IMAGES[1:]):
            in_use = network_input(partial(case.predict, model, images))
            assert torch.equal(network_input(partial(detect, case.adapter(model), images)), in_use)

    def test_maps_are_pooled_where_the_box_is(self, case: Case, model: Any) -> None:
        """A spot on each picture shows where its pixels go in the network's input."""
        for image in IMAGES:
            plain, spotted = (new("RGB", image.size, (90,) * 3) for _ in range(2))
            spotted.paste((250,) * 3, SPOT)
            before, after = (network_input(partial(case.predict, model, [each])) for each in (plain, spotted))
            ([each], _), [change] = detect(case.adapter(model), [image]), (after - before).abs().mean(1)
            (height, width), spot = each.input_size, torch.tensor(SPOT).view(2, 2)
            cells = (change > change.max() / 2).nonzero().flip(1)
            low, high = (corner * width / change.shape[1] for corner in (cells.amin(0), cells.amax(0) + 1))
            gain, corners = (high - low) / (spot[1] - spot[0]), each.boxes.reshape(-1, 2)
            unclipped = (corners > 0) & (corners < torch.tensor(image.size))
            error = (each.in_input.reshape(-1, 2) - (low + gain * (corners - spot[0]))).abs()
            assert (error[unclipped] < 0.03 * max(height, width)).all()
            for level in (level for levels in each.maps.values() for level in levels):
                assert abs(level.shape[1] * width - level.shape[2] * height) <= 1.5 * max(height, width), (
                    "not (C, H, W)"
                )
            if each.maps.get("mid"):
                assert not torch.equal(each.maps["mid"][0], each.maps["backbone"][0])

    def test_the_rate_can_be_changed_and_other_weights_are_refused(self, case: Case, model: Any, head: OODHead) -> None:
        model, head = case.copy(model), copy.deepcopy(head)
        adapter = adapter_for(case.adapter(model))
        head.info = replace(head.info, detector=describe(adapter, list(map(str, range(adapter.label_count)))))
        wrapped = wrap_with_ood(adapter, head)
        wrapped.false_alarm_rate = 0.9999995
        [output] = case.predict(wrapped, IMAGES[:1])
        assert torch.equal(output["is_ood"], output["ood_p_value"] < 1)
        with pytest.raises(OODError, match="between 0 and 1"):
            wrapped.false_alarm_rate = 5
        layer = case.layers(model)[-1]
        layer.load_state_dict({name: 1.5 * each for name, each in layer.state_dict().items()})
        with pytest.raises(OODError, match="other weights"):
            case.predict(wrapped, IMAGES[:1])

    def test_no_detections(self, case: Case, model: Any, head: OODHead) -> None:
        model = case.copy(model)
        case.silence(model)
        output = case.predict(wrap_with_ood(case.adapter(model), head), IMAGES)
        assert_same_predictions(output, case.predict(model, IMAGES))
        assert case.always_has_boxes or not any(len(each["is_ood"]) for each in output)

    def test_bfloat16_autocast(self, case: Case, model: Any, head: OODHead) -> None:
        model = case.copy(model)  # some detectors cache their anchors, in whatever precision they first ran
        wrapped = wrap_with_ood(case.adapter(model), head)
        with torch.autocast("cpu", torch.bfloat16):
            try:
                bare = case.predict(model, IMAGES[:1])
            except (RuntimeError, NotImplementedError):  # a CPU kernel of the framework lacks bfloat16
                bare = None
            if bare:
                assert_same_predictions(case.predict(wrapped, IMAGES[:1]), bare)
                return
        # Then the logits alone are in bfloat16, which ties the scores just the same.
        for layer in set(case.layers(model)):
            layer.register_forward_hook(lambda _, __, logits: logits.bfloat16().float())
        assert_same_predictions(
            case.predict(wrap_with_ood(case.adapter(model), head), IMAGES[:1]), case.predict(model, IMAGES[:1])
        )

    def test_two_threads_do_not_mix(self, case: Case, model: Any, head: OODHead) -> None:
        # Two images of one size: some detectors keep a grid for the last size, which is unsafe even unwrapped.
        images = [IMAGES[0], IMAGES[1].resize(IMAGES[0].size)]
        wrapped, together = wrap_with_ood(case.adapter(model), head), threading.Barrier(2, timeout=120)
        alone = [case.predict(wrapped, [image]) for image in images]

        def run(image: Image) -> Predictions:
            together.wait()
            return case.predict(wrapped, [image])

        with ThreadPoolExecutor(2) as pool:
            for [ours], [expected] in zip(pool.map(run, images), alone, strict=True):
                torch.testing.assert_close(ours, expected)

    def test_the_detector_stays_as_it_was(self, case: Case, model: Any, head: OODHead) -> None:
        before, keys, attributes = case.predict(model, IMAGES[:1]), list(model.state_dict()), set(vars(model))
        case.predict(wrap_with_ood(case.adapter(model), head), IMAGES[:1])
        torch.testing.assert_close(case.predict(model, IMAGES[:1]), before, rtol=0, atol=0)
        assert (list(model.state_dict()), set(vars(model))) == (keys, attributes)
        hooks = [hook for each in model.modules() for hook in (each._forward_hooks | each._forward_pre_hooks).values()]
        assert not any(getattr(hook, "__module__", "").startswith("detector_ood") for hook in hooks)
        torch.save(case.network(model), saved := io.BytesIO())
        assert b"detector_ood" not in saved.getvalue()

    def test_a_head_for_other_views_is_refused(self, case: Case, model: Any) -> None:
        head = OODHead.fit({"logits": torch.randn(40, 17)}, torch.zeros(40))
        with pytest.raises(OODError, match="another detector"):
            case.predict(wrap_with_ood(case.adapter(model), head), IMAGES[:1])
