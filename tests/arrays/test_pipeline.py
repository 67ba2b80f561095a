import threading
import time

import pytest

from qtool import QtoolError
from qtool.arrays import boxes
from qtool.arrays.pipeline import BARRIER, Task, run_tasks

LARGE = boxes.PIECE


def slowly(value):
    return lambda: time.sleep(value % 3 / 1000) or value


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("size", [1, LARGE])
def test_results_arrive_in_order(threads, size):
    seen = []
    run_tasks((Task(slowly(n), seen.append, size) for n in range(60)), threads)
    assert seen == list(range(60))


def test_barriers_and_late_tasks_see_everything_before_them():
    seen, counts = [], []

    def tasks():
        yield from (Task(slowly(n), seen.append, LARGE) for n in range(10))
        yield BARRIER
        counts.append(len(seen))
        yield from (Task(slowly(n), seen.append, LARGE) for n in range(10))
        yield Task(lambda: len(seen), counts.append, late=True)

    run_tasks(tasks(), 3)
    assert counts == [10, 20]


def test_the_first_failure_in_order_is_raised_with_its_place():
    def fail(message, delay):
        time.sleep(delay)
        raise QtoolError("test", message)

    tasks = [
        Task(lambda: fail("first", 0.05), size=LARGE, place="tensor 'a'"),
        Task(lambda: fail("second", 0), size=LARGE, place="tensor 'b'"),
    ]
    with pytest.raises(QtoolError, match="tensor 'a': first"):
        run_tasks(tasks, 2)


def test_large_tasks_run_side_by_side():
    meeting = threading.Barrier(2, timeout=30)
    arrivals = []
    run_tasks([Task(meeting.wait, arrivals.append, LARGE)] * 2, 2)
    assert sorted(arrivals) == [0, 1]


def test_tasks_larger_than_the_budget_run_one_at_a_time():
    running, most = [], []

    def work():
        running.append(1)
        time.sleep(0.002)
        most.append(len(running))

    run_tasks([Task(work, lambda _: running.pop(), 100 * LARGE)] * 6, 4)
    assert most == [1] * 6
