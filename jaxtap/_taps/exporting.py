"""Lets `jax.export` serialize a function that takes or returns `Taps`. Stored programs rely on these names."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax.export

from jaxtap._taps.contents import PathMap, Summary
from jaxtap._taps.summary_json import summary_from_json, to_json
from jaxtap._taps.taps import Taps


def _serialize(static: tuple[Summary]) -> bytes:
    # With the names of the children, a release that has more attributes can still read this.
    attributes = [field.name for field in dataclasses.fields(Taps) if not field.metadata.get("static")]
    return json.dumps({"attributes": attributes, **to_json(static[0])}).encode()


def _build(aux_data: Any, children: Sequence[Any]) -> Taps:
    return Taps(**dict(zip(aux_data["attributes"], children, strict=True)), _summary=summary_from_json(aux_data))


jax.export.register_pytree_node_serialization(
    Taps,
    serialized_name="jaxtap.Taps",
    serialize_auxdata=_serialize,
    deserialize_auxdata=json.loads,
    from_children=_build,
)
jax.export.register_pytree_node_serialization(
    PathMap,
    serialized_name="jaxtap.PathMap",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=json.loads,
)
