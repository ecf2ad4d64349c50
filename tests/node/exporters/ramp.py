"""A load that rises with time, so that each point says which samples it came from."""

from tests.node.store.snapshots import device, fill, snapshot


def store_ramp(folder, start, seconds, gpus=1, after=0):
    """GPU N has a temperature of N + the seconds since `start`."""

    def devices(second):
        fixed = {
            "utilization": 0.5,
            "memory_activity": 0.2,
            "memory_used": 1,
            "memory_free": 3,
            "memory_total": 4,
        }
        return [device(index, {**fixed, "temperature": index + second}) for index in range(gpus)]

    fill(folder, (snapshot(start + second, devices(second)) for second in range(after + 5, seconds + 1, 5)))


def ramp_points(start, seconds, gpu=0, after=0):
    """Its means over 10 s."""
    return [(start + second, gpu + second - 2.5) for second in range(after + 10, seconds + 1, 10)]
