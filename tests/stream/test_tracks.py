import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.special import ndtr

from detector_ood import OODError, OODHead, Tracks
from detector_ood.stream.glimpses import Glimpses
from tests.support import blobs, quick


@pytest.fixture(scope="module")
def head():
    return OODHead.fit(*blobs(600), recipe=quick("default"))


def filmed(count, frames, own_share, shift=0.0, seed=0):
    """(frames, count) p-values. Part of a box's evidence is its object's, and the rest wanders slowly."""
    random = np.random.default_rng(seed)
    wandering = lfilter([0.6], [1, -0.8], random.normal(size=(frames + 30, count)), axis=0)[30:]
    return ndtr(own_share**0.5 * random.normal(size=count) + (1 - own_share) ** 0.5 * wandering - shift)


def verdicts(tracks, p_values):
    tracks.reset()
    return np.stack([tracks.update(np.arange(len(frame)), frame) for frame in p_values])


@pytest.mark.parametrize("frames", [20, 200, 2000])
@pytest.mark.parametrize("own_share", [0, 0.6, 0.95])
def test_few_familiar_tracks_are_ever_flagged_however_long_or_steady(head, frames, own_share):
    p_values = filmed(1500, frames, own_share)
    assert verdicts(Tracks(head), p_values).any(0).mean() < 0.06 < (p_values <= 0.05).any(0).mean()


def test_unknown_tracks_are_caught_soon_and_steadily(head):
    p_values = filmed(500, 100, 0.5, shift=2.3)
    flags = verdicts(Tracks(head), p_values)
    assert flags[9].mean() > 0.5
    assert np.diff(flags, axis=0).sum() < np.diff(p_values <= 0.05, axis=0).sum() / 10


def test_calibration_meets_the_rate_on_the_users_clips(head):
    def clips(seed):
        return filmed(2000, 60, 0.3, shift=0.8, seed=seed)

    tracks = Tracks(head).calibrate([(np.arange(20), frame) for frame in clip] for clip in np.split(clips(0), 100, 1))
    again = Tracks(head, threshold=tracks.threshold)
    assert (
        0.035 < verdicts(again, clips(1)).any(0).mean() < 0.065 < 0.1 < verdicts(Tracks(head), clips(1)).any(0).mean()
    )
    with pytest.raises(OODError, match="needs 19 tracks"):
        tracks.calibrate([[([1, 2], [0.3, 0.4])]])


def test_gaps_weak_boxes_reused_ids_and_no_ids(head):
    tracks = Tracks(head, max_gap=5)
    for _ in range(10):
        tracks.update([7, "b"], [0.002, 0.5])
    for _ in range(5):
        assert not len(tracks.update([], []))
    assert tracks.update([7, None, -1, np.nan, "b"], [1, 0.04, 0.5, 0.04, 0.01]).tolist() == [
        True,
        True,
        False,
        True,
        False,
    ]
    for _ in range(6):
        tracks.update(None, torch.zeros(0))
    assert torch.equal(tracks.update(torch.tensor([7.0]), torch.tensor([0.2])), torch.tensor([False]))
    with pytest.raises(OODError, match="one track id and one p-value"):
        tracks.update([1, 2], [0.5])


@given(st.lists(st.dictionaries(st.integers(0, 5), st.sampled_from([0.002, 0.03, 0.6, 1.0])), max_size=100))
def test_a_tracks_verdict_owes_nothing_to_the_others(head, frames):
    together, alone = Tracks(head, max_gap=2), Tracks(head, max_gap=2)
    for frame in frames:
        own = alone.update([0] * (0 in frame), [frame[0]] if 0 in frame else []).tolist()
        assert own == together.update(list(frame), list(frame.values()))[[each == 0 for each in frame]].tolist()


def test_ended_tracks_are_forgotten(head):
    tracks = Tracks(head)
    for frame in range(3000):
        tracks.update(np.arange(10) + 10 * frame, np.full(10, 0.5))
    assert len(tracks) < 1300
    assert tracks._state.shape[1] < 4000


def test_a_second_network_sees_few_frames_of_a_track():
    glimpses, looks, every = Glimpses(), [], torch.ones(2, dtype=torch.bool)
    for frame in range(100):
        view = glimpses.of_frame([4, -1]).view(
            every, every, lambda mask, at=frame: looks.append(mask) or mask[:, None] * (at + 1.0)
        )
        assert view[0] > 0
    assert torch.stack(looks).sum(0).tolist() == [6, 100]


@pytest.mark.parametrize("ids", [lambda: list(torch.tensor([7])), lambda: [("left", 7)], lambda: np.array([[7]])])
def test_an_id_is_the_same_in_every_frame_whatever_its_type(head, ids):
    tracks = Tracks(head)
    assert [bool(tracks.update(ids(), [0.02])[0]) for _ in range(12)][::11] == [False, True]
    assert not len(tracks.update(np.zeros(0, int), None))  # supervision's, for a frame without tracks
