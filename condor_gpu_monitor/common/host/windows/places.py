"""Our folders. `autostart` decides who may write each."""

import os

ROOT = os.path.join(os.environ.get("PROGRAMDATA") or r"C:\ProgramData", "condor_gpu_monitor")
STATE = os.path.join(ROOT, "state")
TASKS = os.path.join(ROOT, "tasks")  # what the tasks themselves write: logs, locks and positions
PRIVATE = os.path.join(ROOT, "private")
SETTINGS = os.path.join(PRIVATE, "settings.txt")
