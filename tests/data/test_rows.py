"""Whatever a file holds, a reader gives valid boxes or an `OODError`."""

import contextlib
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from detector_ood import OODError, load_dataset
from detector_ood.data.yolo import parse_row
from tests.data.test_formats import GOOD, write

TOKENS = st.sampled_from(
    ["0", "1", "-1", ".5", "1e400", "nan", "2,5", "\u0663", "1_0", "x", "#", '"', "[", "{", "<a>", "null", "\0", "\n"]
)


@given(st.lists(TOKENS | st.floats().map(str), max_size=9))
def test_any_row(tokens):
    with contextlib.suppress(ValueError):
        name, box = parse_row(" ".join(tokens), ["a", "b"])
        assert name == "ab"[int(float(tokens[0]))] or not tokens[0].strip()
        assert all(map(math.isfinite, box))


@given(*[st.floats(0, 1)] * 4)
def test_a_box_and_its_polygon_agree(x, y, width, height):
    _, (x0, y0, x1, y1) = parse_row(f"0 {x} {y} {width} {height}", ["a"])
    assert parse_row(f"0 {x0} {y0} {x1} {y0} {x1} {y1}", ["a"])[1] == (x0, y0, x1, y1)
    assert ((x0 + x1) / 2, y1 - y0) == pytest.approx((x, height))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
@pytest.mark.parametrize("case", ["coco", "voc", "yolo pose", "yolo from Darknet", "yolo from Ultralytics"])
def test_any_edit_of_a_good_file(tmp_path, case, data):
    files = dict(GOOD[case])
    name = data.draw(st.sampled_from([name for name, content in files.items() if isinstance(content, str)]))
    start, length = data.draw(st.integers(0, len(files[name]))), data.draw(st.integers(0, 6))
    files[name] = files[name][:start] + data.draw(TOKENS) + files[name][start + length :]
    with contextlib.suppress(OODError):
        for sample in load_dataset(write(tmp_path, files)):
            assert (sample.boxes[:, :2] < sample.boxes[:, 2:]).all()
            assert ((sample.boxes >= 0) & (sample.boxes <= 100)).all()
