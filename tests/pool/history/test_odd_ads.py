"""Ads as sites really have them. A job is one GPU for 10 h at 50%, unless its case says otherwise."""

import json

import pytest
from pytest import approx

from tests.pool.reports.ads import A100, HOUR, MARCH, T4, gpu, job, native, restarted, stock

END = MARCH + 10 * HOUR
WHOLE = 10, 5, 5, 0
NO_WALL = {"RemoteWallClockTime": None, "LastRemoteWallClockTime": None}
REMOVED = {"JobStatus": 3, "CompletionDate": 0}
BARE = {"GpusProvisioned": None, "AssignedGPUs": None}


def ten(cluster=1, **options):
    return job(cluster, hours=10, **options)


def wall(seconds):
    return dict.fromkeys(NO_WALL, seconds)


def early(**attributes):
    return ten(detail={"Seconds": float(HOUR), "Final": False}, **attributes)


def with_lines(ad, lines):
    return native([ad]).replace("*** ", f"{lines}\n*** ")


HOURS = {
    "no wall time": (ten(**NO_WALL), WHOLE),
    "a wall time of 0": (ten(**wall(0.0)), WHOLE),
    "a tiny wall time": (ten(**wall(1e-320)), WHOLE),
    "a negative wall time": (ten(**wall(-5.0)), WHOLE),
    "a Unix time as the wall time": (ten(**wall(float(END))), WHOLE),
    "a wall time that the dates don't allow": (ten(**wall(1e7)), WHOLE),
    "removed while it ran": (ten(**wall(0.0), **REMOVED, LastJobStatus=2), WHOLE),
    "removed long after it ran": (ten(**REMOVED, EnteredCurrentStatus=END + 99 * HOUR), WHOLE),
    "a start in 1970": (ten(JobCurrentStartDate=1, JobStartDate=1), WHOLE),
    "a start before the submission": (ten(QDate=MARCH, JobCurrentStartDate=11e8, JobStartDate=11e8), WHOLE),
    "a start after the end": (ten(JobCurrentStartDate=5e9, JobStartDate=5e9), WHOLE),
    "an end in 4821": (ten(CompletionDate=9e10, EnteredCurrentStatus=9e10), WHOLE),
    "only a first start": (ten(**NO_WALL, JobCurrentStartDate=None), WHOLE),
    "a billion starts": (ten(NumShadowStarts=10**9), WHOLE),
    "a billion GPUs": (ten(GpusProvisioned=10**9), WHOLE),
    "GPUs only in AssignedGPUs": (
        ten(gpus=[0.5] * 4, GpusProvisioned=None, RequestGPUs=None),
        (40, 20, 20, 0),
    ),
    "a parallel job": (ten(JobUniverse=11, MaxHosts=3, GPUsReasonUsage="one-node"), (30, 5, 5, 20)),
    "steady on flat scratch, in the first release": (early(), WHOLE),
    "figures that stop early": (early(GPUsReasonUsage="stops-early"), (10, 0.5, 0.5, 9)),
    "figures that stop at a shutdown": (early(GPUsReasonUsage="shutdown"), (10, 0.5, 0.5, 9)),
    "throttled figures": (early(GPUsReasonUsage="throttled"), (10, 0.5, 0.5, 9)),
    "on a GPU that it wasn't given": (ten(gpus=[0.0], GPUsReasonUsage="wrong-gpu"), (10, 0, 0, 10)),
    "suspended": (
        ten(
            gpus=[1.0],
            detail={"Seconds": 6.0 * HOUR, "Suspended": 4.0 * HOUR},
            CumulativeSuspensionTime=4 * HOUR,
        ),
        (10, 6, 0, 4),
    ),
    "suspended, in the first release": (ten(CumulativeSuspensionTime=4 * HOUR), (10, 5, 1, 4)),
    "suspended, under the stock monitor": (
        stock(1, 0.5, hours=10, CumulativeSuspensionTime=4 * HOUR),
        (10, 5, 1, 4),
    ),
    "removed while suspended": (ten(**REMOVED, LastSuspensionTime=END - 3 * HOUR), (10, 5, 2, 3)),
    "suspended for longer than it was idle": (ten(CumulativeSuspensionTime=10**9), (10, 5, 0, 5)),
}


@pytest.mark.parametrize("case", HOURS)
def test_hours(command, case):
    ad, expected = HOURS[case]
    result = command.report("usage", [ad], "--json", "--by", "day")
    assert (result.by("Day"), result.json[0]["Runs"]) == ({"2026-03-01": approx(expected)}, 1)


def test_each_run_has_its_own_suspension(command):
    history, epochs = restarted(
        ten(CumulativeSuspensionTime=4 * HOUR), ten(at=12, CumulativeSuspensionTime=5 * HOUR)
    )
    assert command.report("usage", [*epochs, history], "--json").by("Owner") == {
        "user1": approx((20, 10, 5, 5))
    }


SET_ASIDE = {
    "routed": ten(2, RoutedToJobId="1.0", GlobalJobId="ce1#2.0#1"),
    "forwarded": ten(2, JobUniverse=9, GlobalJobId="ap2#2.0#1"),
    "access-point": ten(2, JobUniverse=12),
    "access-point ": ten(2, JobUniverse=7),
    "no-gpu-count": ten(2, **BARE, RequestGPUs=10**9),
    "no-time": ten(2, **wall(9e10), **REMOVED, LastJobStatus=5),
    "no-gpu-count ": ten(2, **BARE, RequestGPUs="two", GPUsAverageUsage=None),
    "no-gpu-count  ": ten(2, **BARE, RequestGPUs=None),
    "no-time  ": ten(2, **NO_WALL, JobStartDate=None, JobCurrentStartDate=None),
    "no-time   ": {"ClusterId": 2, "Owner": "user1", "RequestGpus": 1},
    "startd": ten(StarterExitStatus=0, **wall(4.0 * HOUR)),
    "no-time ": ten(2, **wall(9e10), JobStartDate=None, JobCurrentStartDate=None),
}


@pytest.mark.parametrize("cause", SET_ASIDE)
def test_ads_that_are_set_aside_are_counted_by_cause(command, cause):
    ads = [SET_ASIDE[cause], ten(SubmitterGlobalJobId="ap2#2.0#1")]
    result = command.report("usage", ads, "--json")
    assert result.by("Owner") == {"user1": WHOLE}
    assert f"1 ad(s) are set aside ({cause.strip()})" in result.err
    assert json.dumps({"SetAside": {cause.strip(): 1}}) in result.err


def test_a_grid_job_counts_where_nothing_else_tells_of_it(command):
    assert command.report("usage", [ten(JobUniverse=9)], "--json").by("Owner") == {"user1": WHOLE}


def test_jobs_that_never_ran_and_ads_outside_the_period_are_no_cause_for_a_warning(command):
    never = ten(2, **wall(0.0), **REMOVED, JobStartDate=None, JobCurrentStartDate=None, JobUniverse=12)
    ads = [ten(), never, ten(3, at=48, JobUniverse=12)]
    assert "set aside" not in command.report("usage", ads, "--until", "2026-03-02").err


def test_a_request_that_needs_a_slot(command):
    ads = [
        ten(1, gpus=[0.0] * 4, GpusProvisioned=None),
        ten(2, gpus=[0.0] * 4),
        ten(3, **BARE, gpus=[0.0] * 4),
    ]
    text = native(ads).replace("RequestGPUs = 4", "RequestGPUs = TARGET.TotalGPUs")
    result = command.report("idle", text, "--json")
    assert result.by("Kind", "GPUHours") == {"never-used": (80,)} and "(no-gpu-count)" in result.err


@pytest.mark.parametrize(
    "lines, expected",
    [
        ("GPUsAverageUsage = 0.25\nGpusProvisioned = 2", (10, 2.5, 7.5, 0)),
        ("gpusaverageusage = undefined\nClusterId = 1", (10, 0, 0, 10)),
        ("GPUsAverageUsage = 1 / 4.0\nRequestGPUs = 1", (10, 2.5, 7.5, 0)),
    ],
)
def test_of_a_repeated_attribute_the_last_holds(command, lines, expected):
    assert command.report("usage", with_lines(ten(), lines), "--json").by("Owner") == {"user1": expected}


COSTLY = {
    "long": "0" + "+0" * 200_000,
    "deep": "(" * 100_000 + "0" + ")" * 100_000,
    "deep list": "{ " * 50_000 + "0" + " }" * 50_000,
    "doubling": "A0\n" + "\n".join(f"A{n} = A{n + 1} + A{n + 1}" for n in range(80)),
    "doubling within": "[ " + "".join(f"A{n} = A{n + 1} + A{n + 1}; " for n in range(60)) + "A60 = 0 ].A0",
    "circular": "GPUsAverageUsage + 1",
    "hidden in text": f'eval("0{"+0" * 100_000}")',
    "a slow pattern": f'regexp("(a+)+$", "{"a" * 60}b")',
    "many digits": "9" * 100_000 + "x",
}


@pytest.mark.parametrize("case", COSTLY)
def test_an_expression_that_would_hang_or_crash_costs_only_its_value(command, case):
    result = command.report("usage", with_lines(ten(), f"GPUsAverageUsage = {COSTLY[case]}"), "--json")
    assert result.by("Owner") == {"user1": (10, 0, 0, 10)} and "impossible average" in result.err


@pytest.mark.parametrize(
    "attributes, group",
    [
        ({"AccountingGroup": "physics.user.1"}, "physics"),
        ({"AccountingGroup": "physics.hep.user.1@example.org"}, "physics.hep"),
        ({"AccountingGroup": "user.1"}, None),
        ({"AccountingGroup": "a.b", "AcctGroupUser": "a.b"}, None),
        ({"AccountingGroup": "alias", "AcctGroupUser": "alias"}, None),
        ({"AccountingGroup": "bio.a.b", "AcctGroupUser": "a.b"}, "bio"),
        ({"AccountingGroup": "bio.prod"}, "bio"),
        ({"AccountingGroup": "bio"}, "bio"),
    ],
)
def test_groups(command, attributes, group):
    assert list(
        command.report("usage", [ten(owner="user.1", **attributes)], "--json", "--by", "group").by("Group")
    ) == [group]


RATES = "Model,PerHour\nA100,2.10\nA30,1\nT4,0.30\n*,0.50\n"


@pytest.mark.parametrize(
    "attributes, amount",
    [
        ({"MachineAttrCUDADeviceName0": A100}, "21.00"),
        ({"MachineAttrGPU_NAMES0": A100}, "21.00"),
        ({"GPU_NAMES0": f"{A100},{A100}"}, "21.00"),
        ({"GPU_NAMES0": f"{A100},{T4}"}, "5.00"),
        ({"MATCH_GPUs_DeviceName": T4}, "3.00"),
        ({"MachineAttrGPUs_DeviceName0": f"{A100} MIG 3g.40gb"}, "9.00"),
        ({"MachineAttrGPUs_DeviceName0": f"{A100} MIG 1c.3g.40gb"}, "3.00"),
        ({"MachineAttrGPUs_DeviceName0": "NVIDIA A30 MIG 2g.12gb"}, "5.00"),
    ],
)
def test_the_model_on_a_node_without_this_monitor(command, attributes, amount):
    ads = [stock(1, 0.5, hours=10, **attributes)]
    bill = command.report("cost", ads, "--json", "--rates", command.file(RATES, "rates.csv"))
    assert bill.by("Owner", "CostTotal") == {"user1": (amount,)}


def test_a_slice_of_unknown_size_gets_a_warning(command):
    ad = stock(1, 0.5, AssignedGPUs="MIG-0a1b2c3d", MachineAttrGPUs_DeviceName0=A100)
    assert "MIG slice of unknown size" in command.report("usage", [ad]).err


def test_no_tiny_share_or_huge_energy_spoils_a_bill(command):
    ad = ten(gpus=[gpu(0.5, Share=1e-320)], GPUsEnergyUsage=9e14)
    rates = command.file("Model,PerHour,PerKWh\n*,1,1\n", "rates.csv")
    assert command.report("cost", [ad], "--json", "--rates", rates).by("Owner", "CostTotal") == {
        "user1": ("10.00",)
    }


def stashed(ad, **fields):
    """As condor_adstash writes the attributes that it doesn't know."""
    known = {
        name: value for name, value in ad.items() if name not in ("GPUsDetailUsage", "GPUsCoverageUsage")
    }
    return {**known, "RecordTime": END, "gpuscoverageusage": "1.0", **fields}


DEVICE = 'Devices = \n {\n [\n Id = "GPU-00000000"; \n Uuid = "GPU-0; ]'
STASHED = {
    "cut": (stashed(ten(), gpusdetailusage=f"\n [\n Final = true; \n {DEVICE}..."), WHOLE),
    "cut after its seconds": (
        stashed(ten(), gpusdetailusage=f"[ Seconds = 1.8E+04; {DEVICE}..."),
        (10, 2.5, 2.5, 5),
    ),
    "cut, and stopped early": (
        stashed(ten(), gpusdetailusage=f"[ {DEVICE}...", gpusreasonusage="stops-early"),
        (10, 0, 0, 10),
    ),
    "whole": (stashed(ten(), gpusdetailusage="\n [\n Seconds = 3.6E+04; \n Final = true\n ]"), WHOLE),
    "flattened": (stashed(ten(), **{"GPUsDetailUsage.Seconds": 18000.0}), (10, 2.5, 2.5, 5)),
    "flattened to lower case and text": (
        stashed(
            ten(),
            **{
                "gpusdetailusage.devices": json.dumps([gpu(0.5)]),
                "gpusdetailusage.final": "True",
                "gpusdetailusage.seconds": "18000.0",
            },
        ),
        (10, 2.5, 2.5, 5),
    ),
    "an average as text": (stashed(ten(GPUsAverageUsage=None), gpusaverageusage="0.5"), WHOLE),
    "as Elasticsearch returns it": ({"_index": "jobs", "_source": stashed(ten())}, WHOLE),
}


@pytest.mark.parametrize("case", STASHED)
def test_adstash_s_documents(command, case):
    document, expected = STASHED[case]
    assert command.report("usage", json.dumps(document), "--json").by("Owner") == {"user1": expected}


def test_a_flattened_document_keeps_its_model(command):
    document = json.dumps(STASHED["flattened to lower case and text"][0])
    assert list(command.report("usage", document, "--json", "--by", "model").by("Model")) == [A100]
    assert "1 damaged value" in command.report("usage", document.replace("[{", "[{{")).err


def test_ids_that_were_saved_as_reals(command):
    document = json.dumps(ten(gpus=[0.0], ClusterId=1.0, ProcId=0.0))
    assert " 1.0 " in command.report("idle", document).out


def test_one_bad_line_of_json_costs_only_itself(command):
    lines = [json.dumps(ten()), '{"ClusterId": oops}', '{"Name": 1}', json.dumps(ten(2))]
    result = command.report("usage", "\n".join(lines), "--json")
    assert (
        result.by("Owner") == {"user1": (20, 10, 10, 0)} and "2 ad(s) are set aside (damaged)" in result.err
    )
