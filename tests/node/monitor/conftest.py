import pytest

from tests.node.monitor.node import Node


@pytest.fixture
def node(loop, monkeypatch, tmp_path):
    return Node(loop, monkeypatch, tmp_path)
