"""With each element's value equal to its id, a traced tensor must hold its own origins."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detector_ood.capture import Capture
from detector_ood.capture.lookups import LOST
from detector_ood.capture.trace import Trace


def assigned(x):
    target = torch.zeros(x.shape)
    target[torch.arange(len(x)).flip(0)] = x
    return target


def partly_assigned(x):
    x = x.clone()
    x[:1] = x[-1:] * 1
    return x


def assigned_through_a_view(x):
    x = x.clone()
    x.transpose(0, -1)[..., :1][0] = x.flatten()[-1] * 1
    return x


def assigned_behind_a_view(x):
    x = x.clone()
    view = x[None].transpose(1, -1).detach()
    x[torch.tensor([0])] = x[-1:] * 1
    return view


def index_changed_later(x):
    index = torch.tensor([0, len(x) - 1])
    values, places = x[index].index_select(0, order := torch.tensor([1, 0])).topk(1, dim=0)
    index.zero_(), order.zero_(), places.add_(1).remainder_(2)
    return values


OPERATIONS = {
    "flatten": lambda x: x.flatten(),
    "unsqueeze": lambda x: x.unsqueeze(-1),
    "transpose": lambda x: x.transpose(0, -1),
    "slice": lambda x: x[..., ::2],
    "ends": lambda x: x[None, -2:],
    "rows": lambda x: x[torch.tensor([-1, 0, 0])],
    "list": lambda x: x[[0, -1]],
    "mask": lambda x: x[x >= x.median()],
    "row mask": lambda x: x[torch.arange(len(x)) % 2 == 0],
    "mixed index": lambda x: x[..., torch.tensor([0, -1])],
    "topk": lambda x: x.topk(1, dim=0)[0],
    "topk last": lambda x: torch.topk(x, min(2, x.shape[-1])).values,
    "sort": lambda x: x.sort(descending=True)[0],
    "max": lambda x: x[None].max(-1)[0],
    "max keepdim": lambda x: torch.max(x, dim=0, keepdim=True)[0],
    "cat": lambda x: torch.cat([x[:0], x, x.flip(0)]),
    "cat last": lambda x: torch.cat((x[..., :1], x), dim=-1),
    "stack": lambda x: torch.stack([x, x.flip(-1)], -1),
    "split": lambda x: x.split(1)[-1],
    "iterate": lambda x: next(iter(x[None])),
    "gather": lambda x: x.gather(0, torch.zeros_like(x, dtype=torch.long)),
    "broadcast": lambda x: torch.ones(2, *x.shape) * x,
    "arithmetic": lambda x: (0 + x.double().detach() * 2).float().div_(2),
    "expand": lambda x: x[None].expand(2, *x.shape),
    "assign": assigned,
    "assign part": partly_assigned,
    "assign through a view": assigned_through_a_view,
    "assign behind a view": assigned_behind_a_view,
    "index changed later": index_changed_later,
    "out": lambda x: torch.mul(x.flip(0), 1, out=x.clone()),
}


@given(
    st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=6),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
)
@pytest.mark.parametrize("first", ["flatten", "transpose", "topk last", "cat last"])
def test_any_chain_of_operations(first, names, shape):
    trace, x = Trace(), torch.arange(float(np.prod(shape))).view(shape) + 7
    trace.mark(x, 7)
    with trace:
        for name in [*names, first]:
            x = OPERATIONS[name](x)
    assert type(x) is torch.Tensor
    assert trace.origins(x).tolist() == x.flatten().tolist()


def test_thousands_of_assignments_as_in_nms_class_by_class():
    trace, x = Trace(), torch.rand(3000)
    trace.mark(x)
    with trace:
        target = torch.zeros(3000)
        for index in range(3000):
            target[index] = x[-1 - index]
    assert trace.origins(target).tolist() == list(range(3000))[::-1]


def test_ties_follow_the_operation_that_broke_them():
    trace, x = Trace(), torch.full((50,), 40.0)
    trace.mark(x)
    with trace:
        values, indices = x.sigmoid().bfloat16().topk(9)
    assert trace.origins(values).tolist() == indices.tolist()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.cumsum(0),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: x.copy_(x.flip(0)),
        lambda x: x @ torch.eye(4),
    ],
)
def test_an_unknown_operation_ends_the_trail(operation):
    trace, x = Trace(), torch.rand(4)
    trace.mark(x)
    with trace:
        result = operation(x)
    assert (trace.origins(result) == LOST).all()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:2].copy_(x[2:]),
        lambda x: x.view(2, 2)[0].zero_(),
        lambda x: x.data[:2].masked_fill_(torch.tensor(True), 0),
        lambda x: x.as_strided((2,), (1,)).__setitem__(..., 0),
        lambda x: torch.cumsum(x[2:], 0, out=x[:2]),
        lambda x: torch.nn.functional.relu(x[:2], inplace=True),
        lambda x: torch.ops.aten.copy_.default(x[:2], x[2:]),
        lambda x: torch._foreach_zero_([x[:2]]),
        lambda x: x[:2].__imod__(2),
    ],
)
def test_an_unknown_write_through_a_view_ends_the_trail_of_just_those_elements(write, inference):
    with torch.inference_mode(inference):
        trace, x = Trace(), torch.rand(4)
        trace.mark(x)
        with trace:
            earlier_view, earlier_copy = x.view(2, 2).T, x.clone()
            write(x)
        assert trace.origins(x).tolist() == [LOST, LOST, 2, 3]
        assert trace.origins(earlier_view).tolist() == [LOST, 2, LOST, 3]
        assert trace.origins(earlier_copy).tolist() == [0, 1, 2, 3]


def test_writes_to_freed_memory_do_not_reach_its_next_user():
    trace, x = Trace(), torch.rand(64)
    trace.mark(x)
    with trace:
        for _ in range(20):
            x.clone().zero_()
            assert trace.origins(x.clone()).tolist() == list(range(64))


@pytest.mark.parametrize(
    "blend", [lambda x, y: 0 * x + y, lambda x, y: x.mul_(0).add_(y), lambda x, y: x.clamp(min=y), torch.add]
)
def test_a_blend_of_two_candidates_has_no_origin_but_one_of_a_candidates_own_logits_has(blend):
    trace, x = Trace(candidate_of=lambda ids: ids // 2), torch.rand(3, 2)
    trace.mark(x)
    with trace:
        across, within = blend(x.clone(), x.flip(0)), blend(x.clone(), x.flip(1))
    assert trace.origins(across).tolist() == [LOST, LOST, 2, 3, LOST, LOST]
    assert trace.origins(within).tolist() == list(range(6))


@pytest.mark.parametrize(
    "overwrite", [torch.sigmoid_, lambda z: z.__setitem__(..., z.flip(0)), lambda z: z[1:].div_(2)]
)
def test_views_are_read_as_the_classifier_left_them(overwrite):
    classifier, features = torch.nn.Linear(5, 2), torch.randn(4, 5)
    capture, expected = Capture([classifier], 2, [], ["head"]), features.clone()
    with torch.no_grad():
        with capture.recording():
            overwrite(logits := classifier(features))
            features.zero_()
            scores = logits[:, 0]
        call, position = capture.locate(scores)
        rows = capture.rows(call, position)
        assert torch.equal(rows["head"], expected[position // 2])
        assert torch.equal(rows["logits"], classifier(expected)[position // 2])
