import pytest

from raytrain import Job, UserError
from raytrain.cluster._resources import place, place_trials

LAPTOP = [{"CPU": 2}]
GPUS = [{"CPU": 4}, {"CPU": 32, "GPU": 4, "accelerator_type:L4": 1}, {"CPU": 32, "GPU": 4}]


def placed(how, offers, *overrides):
    placement = how(Job.load(None, ["data.train=a", *overrides]), [{"Resources": offer} for offer in offers])
    return placement.workers, placement.resources


@pytest.mark.parametrize(
    ("offers", "overrides", "expected"),
    [
        ([{"CPU": 1}], [], (1, {"CPU": 1})),
        (LAPTOP, [], (1, {"CPU": 2})),
        (LAPTOP, ["scaling.workers=2"], (2, {"CPU": 1})),
        (LAPTOP, ["scaling.workers=3"], (3, {"CPU": 0.666})),
        ([{"CPU": 64}], [], (4, {"CPU": 16})),
        ([{"CPU": 8}, {"CPU": 8}, {}], [], (2, {"CPU": 8})),
        (GPUS, [], (8, {"GPU": 1, "CPU": 2})),
        (GPUS, ["train.batch_size=3"], (3, {"GPU": 1, "CPU": 2})),
        (GPUS, ["scaling.accelerator_type=L4"], (4, {"GPU": 1, "CPU": 2, "accelerator_type:L4": 0.001})),
        (GPUS, ["scaling.device=cpu", "scaling.resources={CPU: 8}"], (8, {"CPU": 8})),
    ],
)
def test_workers_fit_the_cluster(offers, overrides, expected):
    assert placed(place, offers, *overrides) == expected


@pytest.mark.parametrize(
    ("offers", "override"),
    [(LAPTOP, "scaling.device=gpu"), (LAPTOP, "scaling.resources={CPU: 3}"), (GPUS, "scaling.workers=9")],
)
def test_a_request_that_cannot_fit_is_refused_and_does_not_hang(offers, override):
    with pytest.raises(UserError, match="do not fit"):
        placed(place, offers, override)


def test_trials_share_the_cluster():
    assert placed(place_trials, LAPTOP) == (2, {"CPU": 1})
    assert placed(place_trials, [{"CPU": 24}]) == (6, {"CPU": 4})
    assert placed(place_trials, GPUS, "tune.trials=40") == (8, {"GPU": 1, "CPU": 2})
