from essessey_sync.gunicorn.roster import Shift, choose_leavers


def shifts(count):
    return [Shift() for _ in range(count)]


def test_the_oldest_workers_leave_when_there_are_too_many():
    workers = shifts(5)
    assert choose_leavers(workers, 2) == workers[:3]
    assert choose_leavers(workers, 2) == workers[:3]


def test_a_draining_worker_does_not_count_whatever_its_age():
    workers = shifts(3)
    workers[1].begin_draining()
    assert choose_leavers(workers, 2) == [workers[1]]


def test_workers_are_relieved_only_while_that_keeps_the_processes_within_double():
    draining, first, second = workers = shifts(3)
    draining.begin_draining()
    first.ask_for_relief()
    second.ask_for_relief()
    assert choose_leavers(workers, 2) == [draining, first]
    assert choose_leavers([first, second, Shift()], 2) == [first, second]
