"""Lets `jax.export` serialize a function that takes or returns `Taps`. Stored programs rely on these names."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax.export

from jaxtap._taps.contents import PathMap, Summary, Timing
from jaxtap._taps.manifest import loop_from_json
from jaxtap._taps.taps import Taps


def _serialize(static: tuple[Summary]) -> bytes:
    # With the names of the children, a release that has more attributes can still read this.
    attributes = [field.name for field in dataclasses.fields(Taps) if not field.metadata.get("static")]
    return json.dumps({"attributes": attributes, **dataclasses.asdict(static[0])}).encode()


def _build(aux_data: Any, children: Sequence[Any]) -> Taps:
    timings = tuple(
        (attribute, path, Timing(each["moment"], tuple(map(loop_from_json, each["loops"])), tuple(each["axes"])))
        for attribute, path, each in aux_data["timings"]
    )
    summary = Summary(
        paths=tuple(aux_data["paths"]),
        skipped=tuple(map(tuple, aux_data["skipped"])),
        reduced=aux_data["reduced"],
        ranks=tuple((attribute, path, tuple(ranks)) for attribute, path, ranks in aux_data["ranks"]),
        histograms=tuple((*place, tuple(edges)) for *place, edges in aux_data["histograms"]),
        timings=timings,
        roots=tuple(aux_data["roots"]),
        aliases=tuple(map(tuple, aux_data["aliases"])),
    )
    return Taps(**dict(zip(aux_data["attributes"], children, strict=True)), _summary=summary)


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
