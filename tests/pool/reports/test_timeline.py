"""The timeline in `report job` and `report idle`."""

import random

import pytest
from pytest import approx

from condor_gpu_monitor.common.attributes.timeline import checksum
from condor_gpu_monitor.common.attributes.timeline_reading import BadTimeline, decode, timeline_of
from condor_gpu_monitor.pool.reports.job.drawing import draw, sparkline
from tests.pool.reports.ads import MARCH, as_json, job, restarted
from tests.pool.reports.timelines import timed

BIG = 40000
THREE_PHASES = timed(1, (14, 0.0, 500), (28, 1.0, BIG), (7, None, None), (7, 0.5, 20000))
TEXT = THREE_PHASES["GPUsTimelineUsage"]


def signed(body):
    return f"{body},{checksum(body)}"


def test_a_string_that_was_written_by_hand_from_the_docs():
    timeline = decode(signed("1,1700000000.25,7.00,2,2,1000,AAfQ..-g,AABAPo...APo,..fQ...."))
    assert [(start - 1700000000.25, *rest) for start, *rest in timeline.steps] == [
        (0, 2, 0, 1),
        (2, 1, 1, 1000),
        (3, 1, None, 1000),
        (4, 2, None, None),
        (6, 1, 2, 1000),
    ]


def test_the_rows_in_each_form(command):
    rows = command.report("job 1.0", [THREE_PHASES], "--timeline", "--json").json
    assert len(rows) == 56
    assert rows[14] == {"Start": MARCH + 14 * 120, "Seconds": 120, "Average": 1, "Memory": BIG}
    lines = command.report("job 1", [THREE_PHASES], "--timeline", "--csv").out.splitlines()
    assert lines[:2] == ["Start,Seconds,Average,Memory", f"{MARCH},120,0,500"]
    assert lines[43] == f"{MARCH + 42 * 120},120,,"
    table = command.report("job 1.0", [THREE_PHASES], "--timeline").out.splitlines()
    assert table[-1].split() == [f"{MARCH + 55 * 120}.00", "120.00", "0.50", "20,000", "MiB"]


def test_the_json_of_one_job_has_the_same_fields_with_a_timeline(command):
    assert list(command.report("job 1.0", [THREE_PHASES], "--json").json) == list(
        command.report("job 1.0", [job(1)], "--json").json
    )


def test_a_job_without_one_has_no_rows_and_is_told_so(command):
    result = command.report("job 1.0", [job(1)], "--timeline", "--json")
    assert result.json == [] and "job 1.0 has no timeline" in result.err


def test_the_rows_are_of_one_job(command):
    ads = [THREE_PHASES, job(1, ProcId=1, GlobalJobId="ap1#1.1#1")]
    assert "name one, such as 1.0" in command.report("job 1", ads, "--timeline").err


def test_the_drawing(command):
    assert draw(decode(TEXT), "ascii") == [
        "GPU use        100% |              ############################",
        "                    |              ############################",
        "                    |              ############################       #######",
        "                 0% |______________############################???????#######",
        "Memory   40,000 MiB |              ############################",
        "                  0 |______________############################???????#######",
        "                     0                ? is not measured                1h 52m",
    ]
    assert sparkline(decode(TEXT), 8, "utf-8") == "__████?▄"
    assert sparkline(decode(TEXT), 3, "cp1252", last=21 * 120) == "#?="
    assert "0% |" + "_" * 14 + "█" * 28 in command.report("job 1.0", [THREE_PHASES]).out


def edited(field, value):
    fields = TEXT.split(",")[:-1]
    fields[field] = value
    return signed(",".join(fields))


BAD = {
    "a changed digit": (TEXT.replace("-g", "-f", 1), "is damaged"),
    "truncated": (TEXT[:100], "is damaged"),
    "cut by adstash": (TEXT[:253] + "...", "cut short"),
    "escapes": (signed("1,\x1b]0;title\x07\x1b[2J"), "is damaged"),
    "huge": ("A" * 200_000, "is damaged"),
    "a number": (7, "is damaged"),
    "a list": ([1, 2], "is damaged"),
    "a later version": (edited(0, "2"), "is damaged"),
    "no width": (edited(3, "0"), "is damaged"),
    "endless": (edited(2, "9999999999.00"), "is damaged"),
    "over 100%": (edited(6, "__" * 56), "is damaged"),
    "half a step": (edited(7, "AAA" * 55 + "AA"), "is damaged"),
    "busier than its average": (edited(6, "-g" * 56), "does not agree"),
    "idler than its average": (edited(6, "AA" * 56), "does not agree"),
    "above its peak": (edited(7, "zzz" * 56), "does not agree"),
    "more GPUs": (edited(4, "9"), "does not agree"),
    "an earlier run's": (edited(1, f"{MARCH - 9000}.00"), "another run"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_one_is_set_aside_with_a_warning(command, case):
    value, warning = BAD[case]
    ads = as_json([{**THREE_PHASES, "GPUsTimelineUsage": value}])
    result = command.report("job 1.0", ads)
    assert result.code == 0 and "GPU use " in result.out and "0% |" not in result.out
    assert warning in result.err and "set aside" in result.err and "\x1b" not in result.out + result.err
    assert command.report("job 1.0", ads, "--timeline", "--json").json == []
    assert [it["Code"] for it in command.report("job 1.0", ads, "--json").json["Advice"]] == ["fine"]


def test_idle_sees_no_pause_in_a_timeline_whose_use_is_bad(command):
    values = [
        value
        for case, (value, _) in BAD.items()
        if case not in ("half a step", "above its peak", "more GPUs")
    ]
    ads = [
        {**THREE_PHASES, "GlobalJobId": f"ap1#1.0#{n}", "GPUsTimelineUsage": it}
        for n, it in enumerate(values)
    ]
    assert command.report("idle", as_json(ads), "--json").json == []


def test_one_that_is_left_over_with_its_figures_is_set_aside(command):
    figures = {name: value for name, value in THREE_PHASES.items() if name.endswith("Usage")}
    history, _ = restarted(THREE_PHASES, job(1, at=5, **figures))
    result = command.report("job 1.0", [history], "--timeline", "--json")
    assert result.json == [] and "is an earlier run's" in result.err


def test_no_edit_with_a_good_checksum_crashes_a_reader():
    chance, ad = random.Random(1), {name.lower(): value for name, value in THREE_PHASES.items()}
    outcomes = set()
    for _ in range(600):
        body = list(TEXT[:-9])
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(chance.choice([40, len(body)]))
            body[at : at + chance.randrange(3)] = chance.choice(["", *"019A_-.,é"])
        try:
            outcomes.add(
                bool(draw(timeline_of({**ad, "gpustimelineusage": signed("".join(body))}), "ascii", 9))
            )
        except BadTimeline:
            outcomes.add(False)
    assert outcomes == {True, False}


WORK, IDLE = (0.9, BIG), (0.0, BIG)
ADVICE = {
    "steady, with the usual start and end": ([(2, *IDLE), (56, *WORK), (2, *IDLE)], ["fine"]),
    "a slow start is not starvation": ([(40, *IDLE), (20, *WORK)], ["slow-start"]),
    "a slow start that is a small part of the run": ([(8, *IDLE), (86, *WORK)], ["slow-start"]),
    "a blip doesn't end a slow start": ([(1, 0.06, 500), (39, *IDLE), (20, *WORK)], ["slow-start"]),
    "but it may be starved after it": ([(30, *IDLE), (30, 0.2, BIG)], ["slow-start", "starved"]),
    "evenly starved": ([(1, 0.2, BIG), (1, 0.35, BIG)] * 30, ["starved"]),
    "stalls": ([(4, *WORK), (6, *IDLE)] * 6 + [(4, *WORK)], ["stalls"]),
    "stalls shorter than a step": ([(3, *WORK), (1, 0.3, BIG)] * 12 + [(3, *WORK)], ["stalls"]),
    "a few brief dips": ([(20, *WORK), (1, *IDLE)] * 3 + [(20, *WORK)], ["fine"]),
    "one pause": ([(10, *WORK), (40, *IDLE), (10, *WORK)], ["pause"]),
    "a lighter phase is no pause": ([(20, *WORK), (20, 0.3, BIG), (20, *WORK)], ["fine"]),
    "a gap is no pause": ([(20, *WORK), (20, None, None), (20, *WORK)], ["fine"]),
    "an idle end": ([(20, *WORK), (40, *IDLE)], ["went-idle"]),
    "an idle end with a blip": ([(20, *WORK), (39, *IDLE), (1, 0.06, BIG)], ["went-idle"]),
    "a little work, late": ([(89, *IDLE), (1, 0.8, BIG)], ["slow-start"]),
    "never used": ([(60, *IDLE)], ["never-used"]),
    "both ends": ([(20, 0.0, 500), (20, 0.9, 5000), (20, 0.0, 500)], ["slow-start", "went-idle"]),
    "a leak is no case for a smaller GPU": (
        [(1, 0.4, 1000 + 100 * n) for n in range(60)],
        ["starved", "memory-grows"],
    ),
    "a leak until it hangs": (
        [*[(1, 0.9, 1000 * n) for n in range(1, 41)], (20, *IDLE)],
        ["went-idle", "memory-grows"],
    ),
    "idle after an unseen start": ([(10, None, None), (30, *IDLE), (20, *WORK)], ["pause"]),
    "memory in three steps": ([(20, 0.9, mib) for mib in (10000, 20000, BIG)], ["fine"]),
    "memory that levels off": ([(1, 0.9, min(2000 * n + 1, BIG)) for n in range(60)], ["fine"]),
}


@pytest.mark.parametrize("case", ADVICE)
def test_advice(command, case):
    phases, expected = ADVICE[case]
    report = command.report("job 1.0", [timed(1, *phases)], "--json").json
    assert [item["Code"] for item in report["Advice"]] == expected


def test_idle_and_job_judge_by_the_same_rules(command):
    kinds = {"slow-start": "slow-start", "stalls": "stalled", "pause": "stalled", "went-idle": "went-idle"}
    kinds["never-used"] = "never-used"
    ads = [timed(number, *phases) for number, (phases, _) in enumerate(ADVICE.values(), 1)]
    found = command.report("idle", ads, "--json", "--by", "job").json
    assert {(row["JobId"], row["Kind"]) for row in found} == {
        (f"{number}.0", kinds[code])
        for number, (_, codes) in enumerate(ADVICE.values(), 1)
        for code in codes
        if code in kinds
    }


def test_advice_gives_the_times_and_asks_for_no_fewer_gpus_than_worked(command):
    def words(*phases, **options):
        advice = command.report("job 1.0", [timed(1, *phases, **options)], "--json").json["Advice"]
        return [item["Submit"] or item["Text"] for item in advice]

    [stalls] = words(*[(4, *WORK), (6, *IDLE)] * 6, (4, *WORK), gpus=4)
    assert "stalled 6 times, about every 20m, which took 56% of the run" in stalls
    start, gpus = words((45, *IDLE), (15, *WORK), gpus=2, unused=1)
    assert "the first 1h 30m of 2h" in start and gpus == "request_gpus = 2"
    # 500 MiB a step, with 51,920 MiB to go.
    assert "in another 3h 27m" in words(*[(1, 0.9, 500 * n) for n in range(1, 61)])[0]


def idle(command, ad, *options):
    rows = command.report("idle", [ad], "--json", *options).json
    return {row["Kind"]: approx(row["GPUHours"]) for row in rows}


def test_idle_sees_each_pause_once(command):
    ad = timed(
        1, (15, *IDLE), (5, *WORK), (30, *IDLE), (5, *WORK), (3, *IDLE), (2, *WORK), (15, *IDLE), gpus=2
    )
    assert idle(command, ad) == {"slow-start": 1, "stalled": 2, "went-idle": 1}
    assert idle(command, ad, "--longer-than", "45m") == {"stalled": 2}
    assert idle(command, ad, "--starting", "5m")["stalled"] == 2.2
    assert idle(command, ad, "--since", "2026-03-01T01:10", "--until", "2026-03-01T01:45") == {"stalled": 1}


def test_idle_counts_no_gap_and_no_gpu_twice(command):
    ad = timed(1, (15, *WORK), (15, *IDLE), (6, None, None), (15, *IDLE), (15, *WORK), unused=1)
    assert idle(command, ad) == {"partly-idle": 2, "stalled": 1}


def test_a_job_that_worked_around_a_long_pause_is_not_never_used(command):
    assert idle(command, timed(1, (1, *WORK), (90, *IDLE), (1, *WORK))) == {"stalled": 3}
    assert idle(command, timed(1, (90, *IDLE))) == {"never-used": 3}


def test_idle_warns_of_a_bad_timeline(command):
    result = command.report("idle", [{**THREE_PHASES, "GPUsTimelineUsage": TEXT[1:]}])
    assert "1 run(s) have a timeline that is damaged" in result.err
