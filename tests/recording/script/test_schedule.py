import random
import sys
from collections import UserDict

import pytest
import torch

from memprof.recording.script.activity import Activity, ActivityKind, WorkType, describe
from memprof.recording.script.schedule import Reason, Schedule, ScheduleOptions
from memprof.recording.script.step_counter import StepCounter, UpdateOutcome

TRAIN, EVALUATE = ActivityKind(WorkType.CALL, 1), ActivityKind(WorkType.CALL, 1, False, False)
UPDATE = ActivityKind(WorkType.UPDATE, 2)


@pytest.mark.parametrize(
    ("optimizers", "steps"),
    [
        ("a" * 5, 5),
        ("ab" * 5, 5),
        ("abc" * 5, 5),
        ("aaab" * 2, 6),
        ("aaa" + "bbbb", 6),  # the newcomer is taken for a rare one until it runs again
    ],
)
def test_a_step_ends_with_its_last_optimizer(optimizers, steps):
    step_counter = StepCounter()
    outcomes = [step_counter.count_update(ord(name)) for name in optimizers]
    assert step_counter.updates == outcomes.count(UpdateOutcome.ENDS_STEP) == steps


def test_an_iteration_includes_every_model_of_a_pipeline():
    step_counter = StepCounter()
    for _ in range(4):
        for model in range(3):
            step_counter.begin_activity(ActivityKind(WorkType.CALL, model))
    assert step_counter.step == 3


def recorded_steps(steps, skip=2, count=3):
    """Each of `steps` lists its calls."""
    step_counter = StepCounter()
    schedule, found = Schedule(ScheduleOptions(skip, count, None), step_counter), {}
    for calls in steps:
        for activity in (*calls, Activity(UPDATE)):
            step_counter.begin_activity(activity.kind)
            if schedule.should_record(activity):
                schedule.recorded(activity)
                found[step_counter.updates] = schedule.reason
        step_counter.count_update(UPDATE.subject)
        schedule.steady_left -= schedule.reason is Reason.STEADY
        schedule.begin_step()
    return found


def test_skipped_steps_are_not_recorded():
    assert list(recorded_steps([[Activity(TRAIN)]] * 99, skip=50)) == [0, 1, 50, 51, 52]


def test_a_sanity_check_does_not_stand_for_the_evaluation():
    steps = [[Activity(EVALUATE)] * (n % 10 == 0) + [Activity(TRAIN)] for n in range(40)]
    found = recorded_steps(steps)
    assert list(found) == [0, 1, 2, 3, 4, 10] and found[10] is Reason.EVALUATION


def test_ever_new_models_neither_record_for_ever_nor_crowd_out_the_evaluation():
    steps = [[Activity(ActivityKind(WorkType.CALL, 100 + n))] for n in range(500)] + [
        [Activity(EVALUATE)]
    ]
    found = recorded_steps(steps)
    assert len(found) < 12 and found[500] is Reason.EVALUATION


def test_a_growing_input_is_recorded_ever_more_rarely():
    found = recorded_steps([[Activity(TRAIN, 100 + n)] for n in range(5000)])
    assert len(found) < 16 and max(found) > 5000 / 1.6


def batch(*shape):
    return describe(WorkType.CALL, None, [torch.empty(shape, device="meta")], sys._getframe())


@pytest.mark.parametrize(
    ("shape", "is_recorded"),
    [((8, 1450, 16), True), ((8, 1050, 16), True), ((4, 2000, 16), True), ((7, 1000, 16), False)],
)
def test_a_batch_that_is_longer_in_any_axis_is_recorded(shape, is_recorded):
    steps = [[batch(*shape) if n in (20, 30) else batch(8, 1000, 16)] for n in range(40)]
    assert list(recorded_steps(steps)) == [0, 1, 2, 3, 4] + [20] * is_recorded


def test_batches_of_random_lengths_are_seldom_recorded_and_an_outlier_still_is():
    lengths = random.Random(0).choices(range(10, 1000), k=2000)
    found = recorded_steps([[batch(8, length)] for length in [*lengths, 1300]])
    assert len(found) < 10 and 2000 in found


def test_a_new_optimizer_takes_the_place_of_one_that_is_gone():
    step_counter = StepCounter()
    for fold in range(3):
        step_counter.replace_optimizer()
        step_counter.count_update(fold)
    assert step_counter.updates == 3


def test_a_batch_is_measured_in_whatever_holds_it():
    batch = {"ids": torch.ones(2, 50), "more": [torch.ones(7)]}
    arguments = [UserDict(ids=torch.ones(3)), batch, torch.nn.Linear(9, 9), "text", None]
    assert describe(WorkType.CALL, None, arguments, sys._getframe()).elements == 110


def test_a_model_that_joins_a_loop_after_its_cut_is_not_recorded_for_ever():
    step_counter, recorded = StepCounter(), []
    schedule = Schedule(ScheduleOptions(2, 3, None), step_counter)
    for request in range(100):
        for activity in [Activity(TRAIN), Activity(EVALUATE)][: 1 + (request >= 50)]:
            if (
                iteration := step_counter.begin_activity(activity.kind)
            ) and request - 1 in recorded:
                schedule.should_flush()
                schedule.charge(5000)
                schedule.cuts_loop(iteration)
            if schedule.should_record(activity):
                schedule.recorded(activity)
                recorded.append(request)
    assert recorded == [0, 1, 2, 50]
