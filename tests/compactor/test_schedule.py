"""The compactor's schedule, with no event loop."""

from ebbtide_actors.compactor.schedule import Demanded, Ended, Pressure, Schedule, Summarised, Task, step


class Machine:
    def __init__(self):
        self.schedule, self.now = Schedule(), 0.0

    def __call__(self, signal):
        self.schedule, due = step(self.schedule, signal, self.now)
        return " ".join(task.name.lower() for task in due if task is not Task.WARM)


def pressure(tokens, generation=0, summariser=False):
    return Pressure(generation, "compact" if tokens >= 8_400 else "warning", tokens, 10_000, summariser)


def test_it_announces_once_at_the_warning_mark_and_folds_at_the_compact_mark():
    signal = Machine()
    assert [signal(pressure(tokens)) for tokens in (7_200, 7_900, 8_400, 8_500)] == [
        "announce",
        "",
        "fold",
        "",
    ]


def test_a_fold_waits_for_the_summary_with_a_plan_on_standby():
    signal = Machine()
    assert signal(pressure(7_200, summariser=True)) == "announce summary standby"
    assert signal(pressure(8_400, summariser=True)) == ""
    assert signal(Summarised(0, failed=False)) == "fold"


def test_a_fold_that_changed_nothing_is_tried_again_only_after_growth():
    signal = Machine()
    signal(pressure(8_400))
    assert [signal(s) for s in (Ended(Task.FOLD, 0), pressure(8_699), pressure(8_700))] == ["", "", "fold"]


def test_a_new_generation_starts_afresh():
    signal = Machine()
    for earlier in (pressure(8_400, summariser=True), Summarised(0, False), Ended(Task.FOLD, 0)):
        signal(earlier)
    assert signal(pressure(8_400, 1, summariser=True)) == "announce summary standby"


def test_a_failed_summariser_holds_up_no_fold_and_rests_twice_as_long_each_time():
    signal = Machine()
    signal(pressure(8_400, summariser=True))
    assert signal(Summarised(0, failed=True)) == "fold"
    tries = []
    for signal.now in range(16):
        if "summary" in signal(pressure(8_400, summariser=True)):
            tries.append(signal.now)
            signal(Summarised(0, failed=True))
    assert tries == [1, 3, 7, 15]


def test_a_rest_also_ends_after_some_compactions():
    signal = Machine()
    signal(pressure(7_200, summariser=True))
    signal(Summarised(0, failed=True))
    assert "summary" in signal(pressure(7_200, 1, summariser=True))


def test_a_demand_is_announced_and_keeps_the_background_fold_away():
    signal = Machine()
    assert [signal(s) for s in (Demanded(0), pressure(9_300), Ended(Task.DEMAND, 0))] == [
        "announce",
        "",
        "fold",
    ]


def test_nothing_starts_once_the_pressure_is_gone():
    signal = Machine()
    signal(pressure(8_400, summariser=True))
    assert [signal(None), signal(Summarised(0, failed=False))] == ["", ""]


def test_warming_runs_alone_and_again_after_growth():
    schedule, due = step(Schedule(), Pressure(0, "warning", 72_000, 100_000, False), 0)
    assert Task.WARM in due
    schedule, due = step(schedule, Pressure(0, "warning", 77_000, 100_000, False), 0)
    assert due == []
    assert step(schedule, Ended(Task.WARM, 0), 0)[1] == [Task.WARM]


def test_each_generation_is_warmed_but_never_beside_its_fold():
    schedule, _ = step(Schedule(), pressure(7_200), 0)
    schedule, _ = step(schedule, Ended(Task.WARM, 0), 0)
    assert Task.WARM in step(schedule, pressure(7_200, generation=1), 0)[1]
    schedule, due = step(schedule, pressure(8_400, generation=1), 0)
    assert due == [Task.ANNOUNCE, Task.FOLD]
    assert step(schedule, pressure(9_000, generation=1), 0)[1] == []
