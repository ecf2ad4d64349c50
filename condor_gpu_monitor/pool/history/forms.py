"""What the readers of each form of history file share."""

from __future__ import annotations

from condor_gpu_monitor.common.errors import UserError

FORMS = "a history file, or the output of condor_history with -long, -json, -jsonl or -xml"
MAX_AD = 16 * 1024 * 1024


class Damage:
    """What could not be read in the file `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sentences: list[str] = []
        self.ads = 0

    def add(self, words: str, ads: int = 1) -> None:
        self.sentences.append(f"{self.name}{words}")
        self.ads += ads

    def check_size(self, unfinished: int) -> None:
        if unfinished > MAX_AD:
            raise UserError(f"{self.name} has a record of over {MAX_AD >> 20} MiB: it is not {FORMS}")
