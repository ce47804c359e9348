import math

import pytest
import torch
from torch.autograd.functional import jacobian

from detector_ood.core.recipe import VARIANTS
from detector_ood.flows import Flow, FlowSpec, TrainingSpec, fit_flow
from detector_ood.flows.fold import FoldedFlow
from detector_ood.paper.toy import CELL_AREA, TARGETS, grid
from tests.support import blobs

ARCHITECTURES = ["glow", "realnvp", "nsf"]
SMALL = {"blocks": 3, "width": 16, "acceptance_layers": 2, "acceptance_width": 32}


def scrambled(size, architecture="glow", variant="crsb_ib", **settings):
    """A flow that is far from the identity, without training."""
    base, loss = VARIANTS[variant]
    flow = Flow(size, 3, FlowSpec(architecture=architecture, base=base, loss=loss, **SMALL, **settings))
    flow.eval().requires_grad_(False)
    for parameter in flow.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    flow.whitening.fit(torch.randn(50, size) @ torch.randn(size, size) + 1, noise=0.5)
    if base.endswith("rsb"):
        flow.base.estimate_z(0.01)
    return flow


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_inverts_and_its_log_determinant_matches_autograd(architecture, size):
    flow, u = scrambled(size, architecture).double(), torch.randn(4, size).double()
    z, log_det = flow.to_latent(u)
    torch.testing.assert_close(flow.from_latent(z), u)
    expected = [jacobian(lambda row: flow.to_latent(row[None])[0][0], row).slogdet()[1] for row in u]
    torch.testing.assert_close(log_det, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("variant", ["gaussian", "mog_ib", "rsb", "crsb_ib"])
@pytest.mark.parametrize("architecture", ["glow", "realnvp"])
def test_the_folded_form_is_the_same_function(architecture, variant, size):
    flow, u = scrambled(size, architecture, variant), torch.randn(20, size)
    torch.testing.assert_close(FoldedFlow(flow)(u), flow.score(u), atol=1e-3, rtol=1e-5)


@pytest.fixture(scope="module", params=[*(f"glow:{each}" for each in VARIANTS), "realnvp:crsb_ib", "nsf:crsb_ib"])
def fitted(request):
    architecture, variant = request.param.split(":")
    base, loss = VARIANTS[variant]
    spec = FlowSpec(architecture=architecture, base=base, loss=loss, sigma=0.02, mean_distance=1, **SMALL)
    data = TARGETS["moons"].sample(4000, 0), TARGETS["moons"].sample(1000, 1)
    return fit_flow(*data, 2, spec, TrainingSpec(steps=120, batch_size=256, learning_rate=0.01))


def test_each_class_integrates_to_one_and_samples_follow_it(fitted):
    points = 3 * grid()
    mass = fitted.log_prob(points).exp() * 9 * CELL_AREA
    torch.testing.assert_close(mass.sum(0), torch.ones(mass.shape[1]), atol=0.02, rtol=0)
    samples = fitted.sample(torch.zeros(8000, dtype=torch.long))
    for region in (lambda u: u[:, 1] > 0, lambda u: u[:, 0] > 1.8, lambda u: u.norm(dim=1) < 1.7):
        assert region(samples).float().mean().item() == pytest.approx(mass[region(points), 0].sum().item(), abs=0.03)


def test_training_beats_a_gaussian_and_conditional_flows_classify(fitted):
    points, labels = TARGETS["moons"].sample(2000, 2)
    gaussian = torch.distributions.MultivariateNormal(points.mean(0), points.T.cov()).log_prob(points).mean()
    classes = fitted.log_prob(points).shape[1]
    assert fitted.score(points).mean() - math.log(classes) > gaussian + 0.1
    if fitted.spec.loss != "ml":
        assert (fitted.classify(points).argmax(1) == labels).float().mean() > 0.9


def test_z_is_within_its_stated_error_of_a_closed_form():
    base = Flow(2, 1, FlowSpec(acceptance_layers=1, acceptance_width=1)).eval().requires_grad_(False).base
    first, last = base.acceptance[0], base.acceptance[-1]
    first.weight.copy_(torch.tensor([[1.0, 0]])), first.bias.fill_(0)
    last.weight.fill_(1e4), last.bias.fill_(-1e4)  # accepts where z0 > 1
    base.estimate_z(0.005)
    assert 0 < base.z_error <= 0.005 * base.z
    assert abs(base.z - 0.5 * math.erfc(2**-0.5)) < 4 * base.z_error


@pytest.mark.parametrize("class_term", ["equation", "authors"])
def test_the_loss_is_the_papers(class_term):
    flow = scrambled(3, beta=4.0, class_term=class_term)
    u, labels = torch.randn(9, 3), torch.arange(9) % 3
    z, log_det = flow.to_latent(u)
    normal = torch.distributions.Normal(0, 1).log_prob(z).sum(1)
    alpha = (1 - flow.base.z) ** 99
    density = normal.exp()[:, None] * ((1 - alpha) * flow.base.acceptance(z).sigmoid() / flow.base.z + alpha)
    generative = -(density.sum(1).log() + log_det).mean()
    class_loss = -(density[range(9), labels] / density.sum(1)).log().mean() - (class_term == "authors") * normal.mean()
    torch.testing.assert_close(flow.loss(u, labels), (generative + 4 * class_loss) / 5)


def test_fitting_is_seeded_and_leaves_the_random_state_alone():
    views, labels = blobs(200)
    data, state = (views["logits"], labels), torch.get_rng_state()
    with torch.inference_mode():
        fits = [fit_flow(data, data, 3, FlowSpec(**SMALL), TrainingSpec(steps=5), seed) for seed in (0, 0, 1)]
    scores = [flow.score(data[0]) for flow in fits]
    assert torch.equal(scores[0], scores[1])
    assert not torch.equal(scores[0], scores[2])
    assert torch.equal(state, torch.get_rng_state())


def test_a_flow_that_can_only_overfit_stops_at_the_gaussian():
    train, held_out = ((torch.randn(count, 6), torch.zeros(count, dtype=torch.long)) for count in (60, 2000))
    spec = FlowSpec(base="gaussian", loss="ml", **SMALL)
    flow = fit_flow(train, held_out, 1, spec, TrainingSpec(epochs=400, learning_rate=0.02))
    gaussian = torch.distributions.MultivariateNormal(train[0].mean(0), train[0].T.cov(correction=0))
    assert flow.score(held_out[0]).mean() > gaussian.log_prob(held_out[0]).mean() - 0.01
