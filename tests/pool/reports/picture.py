"""Makes docs/report.png: the top of the page for the made-up month, with some outages and a lease added.

python -m tests.pool.reports.picture docs/report.png
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.pool.archive.demand import Demand
from tests.pool.archive import made_up
from tests.pool.reports import example
from tests.pool.reports.ads import DAY, MARCH

END = MARCH + 32 * DAY
# The GPUs, the days of March, and what kept jobs off them.
OUTAGES = [
    (range(16, 20), 8, 12.5, "down"),
    ([9], 20, 24, "quarantine"),
    (range(24, 28), 16, 17, "draining"),
    (range(32, 36), 2, 6, "stranded"),
    ([29], 11, 15, "blocked"),
    ([34, 35], 18, 28, "free"),  # leased
]


def _outage(number):
    found = ((MARCH + a * DAY, MARCH + b * DAY, name) for gpus, a, b, name in OUTAGES if number in gpus)
    return [(int(since), int(until), name) for since, until, name in found]


def write_archive(folder):
    ads, states, demand = [], [], []
    for ad in example.month():
        (device,) = ad["GPUsDetailUsage"]["Devices"]
        outages = _outage(int(device["Id"][4:], 16))
        if not any(
            since < ad["CompletionDate"] and ad["JobStartDate"] < until for since, until, _ in outages
        ):
            ads.append(ad)
            if ad["QDate"] + 1800 < ad["JobStartDate"] < END:
                asked = f'DeviceName == "{device["Model"]}"'
                kind = Demand("ap1", ad["Owner"], gpus=1, require_gpus=asked, jobs=1)
                demand.append((kind, ad["QDate"], ad["JobStartDate"]))
    for model, (nodes, memory, *_) in example.MODELS.items():
        for node, number in ((node, 4 * int(node[4:]) + place) for node in nodes for place in range(4)):
            moment = MARCH
            for since, until, name in [*_outage(number), (END, END, "")]:
                for condition, *during in ("free", moment, since), (name, since, until):
                    facts = made_up.state(node, f"GPU-{number:08x}", condition, model=model, memory=memory)
                    states += [(facts, *during)] if condition else []
                moment = until
    made_up.write(folder, ads, states, demand)


def draw(picture):
    os.environ.update(TZ="UTC", CONDOR_CONFIG="/dev/null")
    time.tzset()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_archive("gpu-hours")
        lease = "--machine node8 --gpus GPU-00000022,GPU-00000023 --start 2026-03-19 --expires 2026-03-29"
        main(f"lease add --leases leases.db --owner user5 --reason deadline {lease}".split())
        month = "--archive gpu-hours --leases leases.db --since 2026-03 --until 2026-04"
        main(f"report html {month} -o page.html".split())
        flags = "--headless --no-sandbox --hide-scrollbars --disable-lcd-text --window-size=1240,1280"
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        page = Path("page.html").resolve().as_uri()
        subprocess.run(["chromium", *flags.split(), offline, f"--screenshot={picture}", page], check=True)


if __name__ == "__main__":
    draw(Path(sys.argv[1]).resolve())
