import pytest

from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolError


@pytest.mark.parametrize(("version", "nested"), [("23.9.6", False), ("24.6.1", False), ("24.7.3", True)])
def test_the_knob_for_nested_scratch_counts_only_where_htcondor_has_it(version, nested):
    assert NodeConfig({"STARTER_NESTED_SCRATCH": "True", "CONDOR_VERSION": version}).nested_scratch == nested


def test_a_second_startd_is_never_mistaken_for_the_first(tmp_path, monkeypatch):
    (tmp_path / "address").write_text("<first>\n")
    knobs = {"STARTD_ADDRESS_FILE": str(tmp_path / "address")}
    monkeypatch.setenv("CONDOR_INHERIT", "77 <second> 0 0")
    assert NodeConfig(knobs).startd_address(77) == "<first>"
    assert NodeConfig(knobs, "two").startd_address(77) == "<second>"
    with pytest.raises(ToolError, match="two.STARTD_ADDRESS_FILE"):
        NodeConfig(knobs, "two").startd_address(78)
