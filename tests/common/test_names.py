import pytest

from condor_gpu_monitor.common import names
from condor_gpu_monitor.common.names import ModelPattern, best_match

H100 = "NVIDIA H100 80GB HBM3"
A100 = "NVIDIA A100-SXM4-80GB"


@pytest.mark.parametrize(
    ("model", "fitting", "others"),
    [
        (
            H100,
            "H100|H100 SXM|h100-sxm5-80gb|H100 80 GB|H100SXM|H100 80G|h1*",
            "H100 PCIe|H100 NVL|H10|GH100",
        ),
        ("NVIDIA H100 PCIe", "H100|H100 80GB PCIe", "H100 SXM|H100 NVL"),
        ("NVIDIA H200", "H200 SXM|H200 141GB", "H200 NVL|H20"),
        (A100, "A100 SXM|A100SXM4|A100 80GB SXM4|Tesla A100|NVIDIA|A 100", "A10|A100 40GB|A100 SXM5|AMD"),
        ("NVIDIA A10", "A10|A10 24GB", "A100|A100 80GB|A10G|A10 SXM"),
        ("NVIDIA L40S", "L40S|l40s 48gb", "L40|L4"),
        ("NVIDIA GeForce RTX 4090", "RTX4090|4090|GeForceRTX4090|rtx_4090", "RTX 409|RTX 4090 Ti"),
        ("Tesla T4", "NVIDIA T4|T4 16GB", "T400|16GB"),
        ("AMD Instinct MI300X", "MI300X|MI 300X", "MI300|MI300A"),
        (None, "*|default", "H100"),
    ],
)
def test_short_names_of_models(model, fitting, others):
    tried = [*fitting.split("|"), *others.split("|")]
    assert [name for name in tried if ModelPattern.of(name).matches(model, None)] == fitting.split("|")


@pytest.mark.parametrize(
    "name", ["nvidia_h200_nvl_4g.71gb", "H200 MIG 4g.71gb", "H200 (4g.71gb)", "h200:4g_71gb", "mig-4g.71gb"]
)
def test_names_of_a_slice(name):
    assert ModelPattern.of(name).matches("NVIDIA H200 NVL MIG 4g.71gb", "4g.71gb")
    assert not ModelPattern.of(name).matches("NVIDIA H200 NVL", None)


@pytest.mark.parametrize(
    ("model", "best", "others"),
    [
        (A100, "A100 80GB", ["NVIDIA A100", "*", "NVIDIA"]),
        (H100, "H100 SXM", ["H100", "H100 PCIe"]),
        ("NVIDIA GeForce RTX 3080", "RTX 3080", ["RTX 3080 12GB"]),
        ("Tesla T4", "T4", ["Tesla", "*"]),
        ("Tesla T4", "Tesla", ["*"]),
    ],
)
def test_the_most_exact_name_wins(model, best, others):
    assert best_match(map(ModelPattern.of, [*others, best]), model, None) == ModelPattern.of(best)


def test_keys():
    assert names.owner_key("User1@example.org") == "user1"
    assert names.group_key("Physics.CMS") == "physics.cms"
    assert names.project_key(" Dark  Matter") == "dark matter"
    assert names.machine_key("Node1.example.org") == "node1"
    assert names.machine_key("192.0.2.1") == "192.0.2.1"
    assert names.model_key("NVIDIA GeForce RTX 4090") == names.model_key("rtx4090") == "rtx4090"
    assert names.same_machine("NODE1", "node1.example.org.")
    assert not names.same_machine("node1.a.example.org", "node1.b.example.org")
    assert not names.same_machine("node1", "node10")
