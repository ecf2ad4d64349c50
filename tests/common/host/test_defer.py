import sys

import pytest

from condor_gpu_monitor.common.host.imports import defer


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setitem(sys.modules, "colorsys", None)
    del sys.modules["colorsys"]


def is_loaded():
    return sys.modules["colorsys"].__spec__ is not None


def test_a_deferred_module_loads_at_its_first_use(unloaded):
    defer("colorsys")
    import colorsys

    assert not is_loaded()
    assert colorsys.rgb_to_hsv(0, 0, 1)[2] == 1 and is_loaded()
    assert colorsys.hsv_to_rgb is sys.modules["colorsys"].hsv_to_rgb
    assert not hasattr(colorsys, "nonsense")


def test_a_named_function_loads_it_only_when_called(unloaded):
    defer("colorsys", "rgb_to_hsv")
    from colorsys import rgb_to_hsv

    assert not is_loaded()
    assert rgb_to_hsv(0, 0, b=1)[2] == 1 and is_loaded()


def test_a_loaded_module_stays():
    defer("sys")
    assert sys.modules["sys"] is sys
