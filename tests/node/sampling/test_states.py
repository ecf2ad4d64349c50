import pytest

from condor_gpu_monitor.node.sampling.states import (
    BoardEvent,
    BoardState,
    WorkerEvent,
    WorkerState,
    board_after,
    worker_after,
)

# A row for each state, and a column for each event, in the order of the enums.
WORKER = """
    IDLE         STOPPED      STOPPED      BACKING_OFF  STOPPED  STOPPED
    IDLE         ASKED        IDLE         BACKING_OFF  IDLE     STOPPED
    ASKED        ASKED        IDLE         BACKING_OFF  ASKED    STOPPED
    BACKING_OFF  BACKING_OFF  BACKING_OFF  BACKING_OFF  STOPPED  BACKING_OFF
"""
BOARD = """
    PROMPT  STARTING  SLOW  HUNG
    PROMPT  SLOW      SLOW  HUNG
    PROMPT  SLOW      SLOW  HUNG
    PROMPT  HUNG      SLOW  HUNG
"""


@pytest.mark.parametrize(
    ("after", "states", "events", "table"),
    [(worker_after, WorkerState, WorkerEvent, WORKER), (board_after, BoardState, BoardEvent, BOARD)],
    ids=["worker", "board"],
)
def test_each_transition(after, states, events, table):
    assert [after(state, event).name for state in states for event in events] == table.split()
