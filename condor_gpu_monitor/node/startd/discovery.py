"""CUDA's order of devices, from HTCondor's own discovery, for slots whose ads don't give it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import run_tool

_NESTED_AD = re.compile(r"^(\w+)=\[(.*)\]$", re.MULTILINE)
_STRING_MEMBER = re.compile(r'(\w+)="([^"]*)"')


def lacks_cuda_order(properties: Mapping[str, Mapping[str, str]]) -> bool:
    """Whether the slots' properties lack CUDA's order, as with -not-nested or ids listed by hand."""
    return any(re.fullmatch(r"CUDA\d+", name) and not known for name, known in properties.items())


def parse_discovery(text: str) -> dict[str, dict[str, str]]:
    ads = {name: dict(_STRING_MEMBER.findall(members)) for name, members in _NESTED_AD.findall(text)}
    # What all devices have in common, which for a single one is everything, stands apart.
    common = ads.pop("Common", {})
    return {name: {**common, **ad} for name, ad in ads.items() if name.startswith("CUDA")}


def cuda_properties(config: NodeConfig, seconds: float = 60.0) -> dict[str, dict[str, str]]:
    return parse_discovery(
        run_tool([config.tool("condor_gpu_discovery"), "-by-index", "-properties", "-nested"], seconds)
    )
