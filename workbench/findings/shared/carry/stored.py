"""Repairs that keep a value for later without its graph."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.findings.context import Context
from workbench.findings.repair import Repair
from workbench.findings.shared.carry.carry import BackwardFinding
from workbench.findings.shared.carry.detaching import detached_at
from workbench.findings.shared.carry.effects import with_effects_of_detaching
from workbench.source.edits import Replacement, all_or_nothing
from workbench.source.stores import Store, find_store


class CarriedTensor(NamedTuple):
    made_at: int
    store: Store | None


def carried_tensors(context: Context, finding: BackwardFinding) -> list[CarriedTensor]:
    assert finding.carry is not None
    producers = dict.fromkeys(edge.producer for edge in finding.carry.crossings)
    sites = [context.trace.site_of(producer) for producer in producers]
    return [
        CarriedTensor(site, find_store(context.program, holders, site))
        for holders, site in zip(finding.carry.holders, sites, strict=False)
    ]


def detached_at_stores(context: Context, tensors: list[CarriedTensor]) -> list[Replacement]:
    """Detach all of the tensors, or none if one of them cannot be."""
    each = [detached_at(context, store) if store else [] for _, store in tensors]
    return all_or_nothing(each)


def detach_stored(context: Context, finding: BackwardFinding) -> Iterator[Repair]:
    repair = Repair(
        "Store the value without its graph.",
        "Stored values become constants.",
        detached_at_stores(context, carried_tensors(context, finding)),
        keeps_gradients=False,
        choose_if="the old entries are meant to be used again as data",
    )
    yield from with_effects_of_detaching(context, finding, repair)
