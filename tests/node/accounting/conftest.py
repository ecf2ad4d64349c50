import pytest

from tests.node.accounting.node import Node


@pytest.fixture
def node():
    return Node()
