"""The mappings that tell condor_adstash and Elasticsearch the types of our job attributes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.declared import Attribute

_FIELD_TYPES: dict[str, dict[str, Any]] = {
    declared.REAL: {"type": "double"},
    declared.INTEGER: {"type": "long"},
    declared.INTEGERS: {"type": "long"},
    declared.BOOLEAN: {"type": "boolean"},
    declared.STRING: {"type": "keyword"},
    declared.ENCODED: {"type": "keyword", "index": False, "doc_values": False},
    declared.DATE: {"type": "date", "format": "epoch_second"},
    declared.AD: {"type": "object"},
    declared.ADS: {"type": "nested"},
}


def _fields(attributes: Iterable[Attribute]) -> dict[str, Any]:
    fields = {}
    for attribute in attributes:
        # An existing index can't change a field's type, and the stock monitor's peak is a real.
        field = _FIELD_TYPES[declared.REAL if attribute.unit == "MiB" else attribute.type]
        members = declared.MEMBERS.get(attribute.name)
        fields[attribute.name] = {**field, "properties": _fields(members)} if members else field
    return fields


def custom_field_properties() -> str:
    """The JSON for condor_adstash's `--custom_field_properties`."""
    return json.dumps(_fields(declared.JOB_ATTRIBUTES), indent=2) + "\n"


def index_mapping() -> str:
    """The JSON mapping for an older condor_adstash, which sends unknown numbers as lower-case strings."""
    numbers = {
        attribute.key: {"type": "double", "ignore_malformed": True}
        for attribute in declared.JOB_ATTRIBUTES
        if attribute.type in (declared.REAL, declared.INTEGER)
        and attribute not in (declared.AVERAGE, declared.MEMORY)
    }
    return json.dumps({"properties": numbers}, indent=2) + "\n"


# By the name that `configure --show` takes.
FILES = {"adstash-fields.json": custom_field_properties, "adstash-index-mapping.json": index_mapping}
