import math

import pytest

from archspan.config.course import Course, with_defaults
from archspan.config.load import load_settings

PEAK, FLOOR, WARMUP, STEPS, DECAY = 1e-3, 1e-4, 10, 100, 20
AFTER_WARMUP = {
    "constant": lambda step: PEAK,
    "linear": lambda step: PEAK - (PEAK - FLOOR) * (step - WARMUP) / (STEPS - WARMUP),
    "cosine": lambda step: FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2,
    "wsd": lambda step: min(PEAK, FLOOR + (PEAK - FLOOR) * (STEPS - step) / DECAY),
}


def course_of(train, optimizer=None, epoch=50, pretrained=False, **more):
    tables = {"train": {"global_batch": 4} | train, "optimizer": optimizer or {}, "data": {"seq_len": 8}}
    return Course(with_defaults(Course(load_settings(None, tables | more), epoch), pretrained), epoch)


@pytest.mark.parametrize("length", [{"steps": STEPS}, {"epochs": 8}, {"tokens": STEPS * 4 * 8}])
@pytest.mark.parametrize("schedule", AFTER_WARMUP)
def test_a_schedule_follows_its_formula(schedule, length):
    options = {"schedule": schedule, "lr": PEAK, "min_lr": FLOOR, "warmup_steps": WARMUP, "decay_steps": DECAY}
    course, steps = course_of(length, options), range(1, STEPS + 1)
    expected = [PEAK * step / WARMUP if step <= WARMUP else AFTER_WARMUP[schedule](step) for step in steps]
    assert [course.lr(step, 4 * step) for step in steps] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("length", "sizes"),
    [({"steps": 3}, [4, 4, 4]), ({"epochs": 1}, [4, 4, 2]), ({"epochs": 0.5}, [4, 1]), ({"tokens": 33}, [4, 4])],
)
def test_a_length_gives_consecutive_samples_and_only_epochs_end_on_a_short_step(length, sizes):
    batches = list(course_of(length, epoch=10).batches(0, 0))
    assert [len(batch) for batch in batches] == sizes
    assert [number for batch in batches for number in batch] == list(range(sum(sizes)))


@pytest.mark.parametrize(
    ("more", "lr"), [({}, 3e-4), ({"pretrained": True}, 2e-5), ({"pretrained": True, "lora": {}}, 2e-4)]
)
def test_the_defaults_suit_the_case(more, lr):
    optimizer = course_of({"steps": 1000}, {"schedule": "wsd"}, **more).settings.optimizer
    assert (optimizer.lr, optimizer.min_lr, optimizer.warmup_steps, optimizer.decay_steps) == (lr, lr / 10, 30, 100)


def test_no_default_overwrites_a_zero():
    course = course_of({"steps": 1000}, {"min_lr": 0, "warmup_steps": 0})
    assert (course.lr(1, 4), course.lr(1000, 4000)) == (pytest.approx(3e-4, rel=1e-4), 0)
