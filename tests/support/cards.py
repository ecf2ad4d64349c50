"""Simulated AMD and Intel cards: a sysfs tree whose files follow a known load.

    with Cards(folder, [MI210, {**MI300, "partitions": 4}]) as cards:   # a thread keeps the files current
        cards.load(2, busy=0.6, memory=2048)                            # on the second partition

A unit is what a job is given: a card or a partition, numbered as HIP would. Loads go through a journal like
that of the NVIDIA simulator, so `gpu_load -d UNIT` works with SIMULATED_GPUS set to `cards.gpus.journal`.
Without `with`, call `write(time)` to move the files on a clock of your own.

A card's other keys: busy_before (seconds on its counters at the start), asleep, always_busy, dead_counters,
serial, domain, bus, and first_die (the card that reports the energy of all the cards that name it).
"""

import shutil
import struct
import threading
from pathlib import Path

from tests.support import nvidia
from tests.support.other_sim.journal import Journal

MIB = 2**20
IDLE_WATTS, BUSY_WATTS = 40, 300
RESERVE_MIB = 283
UNFILLED = 2**64 - 1

RADEON = {"driver": "amdgpu", "chip": "744C", "memory": 24560, "table": 3, "dead_counters": "unfilled"}
MI210 = {"driver": "amdgpu", "chip": "740F", "memory": 65520, "table": 3, "name": "AMD Instinct MI210"}
MI250 = {**MI210, "chip": "740C", "name": "AMD Instinct MI250X"}
MI300 = {**MI210, "chip": "74A1", "memory": 196608, "table": 8, "dies": 8, "name": "AMD Instinct MI300X"}
ARC_I915 = {"driver": "i915", "chip": "56A5"}
ARC_XE = {"driver": "xe", "chip": "E20B"}

# By version: the size, and the offsets of energy, clock, busy, ticks and die 0, and a partition's stride.
TABLES = {
    1: (96, 24, 32, 80),
    3: (120, 24, 32, 80),
    4: (288, 24, 32, 56),
    5: (360, 88, 96, 120),
    6: (1664, 16, 24, 68, 32, 416, 168),
    7: (2208, 24, 32, 76, 40, 448, 232),
    8: (3872, 24, 32, 76, 40, 464, 440),
}


def watts(busy):
    return IDLE_WATTS + (BUSY_WATTS - IDLE_WATTS) * busy


def metrics_table(version, energy, clock, busy, ticks, partitions):
    """`partitions` has a list of its dies' counters for each."""
    if version == 9:
        dies = [die for partition in partitions for die in partition]
        listed = [(0, "H", [55]), (7, "Q", [energy]), (8, "Q", [clock]), (9, "I", [ticks]), (20, "I", [busy])]
        listed += [(41, "H", [0] * 40), (43, "Q", dies + [UNFILLED] * (8 - len(dies)))]
        body = b"".join(
            struct.pack(
                f"<Q{len(values)}{kind}", "BbHhIiQ".index(kind) << 20 | name << 10 | len(values), *values
            )
            for name, kind, values in listed
        )
        return struct.pack("<HBBi", len(body) + 8, 1, 9, len(listed)) + body
    size, *offsets = TABLES[version]
    table = bytearray(struct.pack("<HBB", size, 1, version).ljust(size, b"\xff"))
    for offset, kind, value in zip(offsets, "QQII", (energy, clock, busy, ticks)):
        struct.pack_into(f"<{kind}", table, offset, value)
    for index, dies in enumerate(partitions if version >= 6 else ()):
        struct.pack_into(f"<{len(dies)}Q", table, offsets[4] + index * offsets[5], *dies)
    return bytes(table)


class Cards:
    def __init__(self, folder, cards, start=None):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.sysfs = Path(folder) / "sys"
        self.cards = [dict(card) for card in cards]
        self.time = self._start = start or nvidia.boot_time()
        self.gpus = nvidia.Gpus(folder, [{"cuda": unit} for unit in range(16)])
        self.journal = Journal(self.gpus.journal)
        self._files = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = None
        self.write(self.time)

    def __enter__(self):
        def follow():
            while not self._stopped.wait(0.02):
                self.write(nvidia.boot_time())

        self._thread = threading.Thread(target=follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        self._thread.join()

    def load(self, unit, busy, memory, pid=None):
        self.gpus.load(unit, busy, memory, pid, since=None if self._thread else self.time)

    def unload(self, unit, pid=None):
        self.gpus.load(unit, 0, 0, pid, kind=-1, since=None if self._thread else self.time)

    def address(self, number):
        """Falling, so that neither HIP's order nor the cards' is that of the bus."""
        card = self.cards[number]
        return f"{card.get('domain', 0):04x}:{card.get('bus', 0xC3 - 0x10 * number):02x}:00.0"

    def device_folder(self, number):
        return self.sysfs / f"class/drm/card{number + 1}/device"

    def units(self, number):
        counts = [card.get("partitions", 1) for card in self.cards]
        return range(sum(counts[:number]), sum(counts[: number + 1]))

    def write(self, time):
        """A card with gone=True loses its files. One with `files` has those in place of its own."""
        with self._lock:
            self.time = time
            self.journal.replay()
            files = {"class/drm/version": "drm 1.1.0 20060810", **self._kfd()}
            for number, card in enumerate(self.cards):
                own = self._amd(number, card) if card["driver"] == "amdgpu" else self._intel(number, card)
                vendor = "1002" if card["driver"] == "amdgpu" else "8086"
                own["device/power/runtime_status"] = "suspended" if card.get("asleep") else "active"
                own["device/hwmon/hwmon3/name"] = card["driver"]
                own["device/uevent"] = (
                    f"DRIVER={card['driver']}\nPCI_ID={vendor}:{card['chip']}\nPCI_SLOT_NAME={self.address(number)}"
                )
                own = {} if card.get("gone") else {**own, **card.get("files", {})}
                files.update({f"class/drm/card{number + 1}/{name}": value for name, value in own.items()})
            self._replace({name: value for name, value in files.items() if value is not None})

    def _replace(self, files):
        """A value of OSError is a file that fails to read."""
        for name in self._files.keys() - files.keys():
            path = self.sysfs / name
            path.rmdir() if path.is_dir() else path.unlink()
            for folder in path.parents:
                if folder.name == "proc" or any(folder.iterdir()):
                    break
                folder.rmdir()
        for name, value in files.items():
            path = self.sysfs / name
            if self._files.get(name) == value:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if value is OSError:
                path.unlink(missing_ok=True)
                path.mkdir()
                continue
            shutil.rmtree(path, ignore_errors=True)
            fresh = self.sysfs / "fresh"
            fresh.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
            fresh.rename(path)
        self._files = files

    def _busy_seconds(self, unit, card):
        return card.get("busy_before", 10) + self.journal.busy_seconds(unit, 0, self.time)

    def _totals(self, number, card):
        """A card's seconds since boot, the busy ones among them, and its joules."""
        units = self.units(number)
        seconds = self.time - self._start + card.get("busy_before", 10) + 100
        busy = sum(self._busy_seconds(unit, card) for unit in units) / len(units)
        return seconds, busy, IDLE_WATTS * seconds + (BUSY_WATTS - IDLE_WATTS) * busy

    def _amd(self, number, card):
        units = self.units(number)
        running = [interval for unit in units for interval in self.journal.running(unit, self.time)]
        busy_now = min(1, sum(interval.busy for interval in running) / len(units))
        seconds, busy, joules = self._totals(number, card)
        draw = watts(busy_now)
        if "first_die" in card:
            package = [n for n, other in enumerate(self.cards) if other.get("first_die") == number]
            joules = sum(self._totals(n, self.cards[n])[2] for n in package)
            draw = sum(watts(sum(s.busy for s in self.journal.running(n, self.time))) for n in package)
        dies_each = card.get("dies", 1) // len(units)
        dies = [[round(self._busy_seconds(unit, card) * 1e5)] * dies_each for unit in units]
        counters = [
            round(joules * 2**16),
            round(seconds * 1e9),
            round(busy * 1e5) % 2**32,
            round(seconds * 1e3),
        ]
        if card.get("dead_counters"):
            counters[0] = round(joules * 900) if card["dead_counters"] == "unfilled" else 0
            counters[2], dies = 2**32 - 1 if card["dead_counters"] == "unfilled" else 0, []
        hwmon, is_mi300 = "device/hwmon/hwmon3", "dies" in card
        sensors = {
            "device/gpu_busy_percent": 100 if card.get("always_busy") and running else round(busy_now * 100),
            "device/mem_busy_percent": round(busy_now * 25),
            "device/gpu_metrics": metrics_table(card["table"], *counters, dies),
            f"{hwmon}/power1_{'input' if is_mi300 else 'average'}": round(draw * 1e6),
            f"{hwmon}/power1_cap": BUSY_WATTS * 10**6,
            f"{hwmon}/temp{2 if is_mi300 else 1}_input": 56000,
            f"{hwmon}/freq1_input": 1700 * 10**6,
        }
        used = RESERVE_MIB + card.get("display", 0) + sum(interval.memory for interval in running)
        mode = {1: "SPX", 2: "DPX", 4: "QPX", 8: "CPX"}[len(units)]
        return {
            **(dict.fromkeys(sensors, OSError) if card.get("asleep") else sensors),
            "device/mem_info_vram_total": card["memory"] * MIB,
            "device/mem_info_vram_used": round(used * MIB),
            "device/product_name": card.get("name"),
            "device/unique_id": card.get("serial", f"{0xA0 + number:x}c0cb9338716a18"),
            "device/current_compute_partition": mode if is_mi300 else None,
        }

    def _kfd(self):
        nodes = {
            unit: (number, card, index)
            for number, card in enumerate(self.cards)
            for index, unit in enumerate(self.units(number))
            if card["driver"] == "amdgpu"
        }
        if not nodes:
            return {}
        (self.sysfs / "class/kfd/kfd/proc").mkdir(parents=True, exist_ok=True)
        files = {
            "topology/nodes/0/properties": "cpu_cores_count 64\nsimd_count 0",
            "topology/nodes/0/gpu_id": 0,
        }
        running = {unit: self.journal.running(unit, self.time) for unit in nodes}
        # A process of a card with vulkan=True does not go through KFD.
        running = {unit: [] if nodes[unit][1].get("vulkan") else own for unit, own in running.items()}
        pids = {interval.pid for own in running.values() for interval in own}
        for unit, (number, card, index) in nodes.items():
            node, gpu_id, count = f"topology/nodes/{unit + 1}", 41000 + 7 * unit, len(self.units(number))
            location = int(self.address(number)[5:7], 16) << 8 | index
            files[f"{node}/gpu_id"] = gpu_id
            files[f"{node}/mem_banks/0/properties"] = f"size_in_bytes {card['memory'] * MIB // count}"
            files[f"{node}/properties"] = (
                f"simd_count 416\ngfx_target_version {int(card['chip'], 16)}\nlocation_id {location}\n"
                f"domain {card.get('domain', 0)}\nnum_xcc {card.get('dies', 1) // count}"
            )
            # Every ROCm process holds a little on each GPU that it can open.
            files.update({f"proc/{pid}/vram_{gpu_id}": 2 * MIB for pid in pids})
            for interval in running[unit]:
                files[f"proc/{interval.pid}/vram_{gpu_id}"] = round(interval.memory * MIB)
                files[f"proc/{interval.pid}/queues/{unit}/gpuid"] = str(gpu_id).encode()
        return {f"class/kfd/kfd/{name}": value for name, value in files.items()}

    def _intel(self, number, card):
        """A card with `lingers` stays awake that many times as long as it works."""
        seconds, busy, joules = self._totals(number, card)
        slept = 0 if card.get("dead_counters") else round((seconds - busy * card.get("lingers", 1)) * 1000)
        hwmon = "device/hwmon/hwmon3"
        if card["driver"] == "i915":
            files = {"gt/gt0/rc6_residency_ms": (slept + card.get("slept_before", 0)) % 2**32}
            files.update({f"{hwmon}/energy1_input": round(joules * 1e6), f"{hwmon}/temp1_input": 55000})
        else:
            files = {f"{hwmon}/energy1_input": 0, f"{hwmon}/energy2_input": round(joules * 1e6)}
            for gt, name, milliseconds in ("gt0", "gt0-rc", slept), ("gt1", "gt1-mc", 5):
                files[f"device/tile0/{gt}/gtidle/name"] = name
                files[f"device/tile0/{gt}/gtidle/idle_residency_ms"] = milliseconds
        return dict.fromkeys(files, OSError) if card.get("asleep") else files
