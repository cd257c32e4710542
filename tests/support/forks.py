"""Paged calls whose requests begin with the same pages."""

from unittest.mock import patch

import calls
import pytest
import torch

from rapt.kernels.passes.prefixes import config


def eagerly():
    """Prefixes are shared in calls of a test's size too."""
    return patch.multiple(config, _LEAST_SAVING=0, LEAST_BLOCKS=0)


@pytest.fixture
def eager_sharing():
    with eagerly():
        yield


def forked(requests, device, geometry, page_size=16, store=calls.paged, **options):
    """Each request is (queries, keys), or (queries, keys, an earlier request, the keys that it has from that one)."""
    sequences = calls.random_sequences([request[:2] for request in requests], device, geometry)
    forks = [(own, *request[2:]) for own, request in enumerate(requests) if request[2:]]
    for own, parent, keys in forks:
        for part in (1, 2):
            sequences[own][part][:keys] = sequences[parent][part][:keys]
    call = store(sequences, page_size, **options)
    table = call.arguments["page_table"]
    for own, parent, keys in forks:
        table[own, : keys // page_size] = table[parent, : keys // page_size]
    return call


def shared_keys(plan):
    """The keys that each request of a plan reads together with others."""
    from rapt.runtime.workspace import Workspace

    selection = plan._planned.selection(plan._shared.buffer.device)
    lists = selection.carve(Workspace(plan._shared.buffer)).lists.prefixes
    blocks = lists.records[:, 0] if lists and lists.capacity else torch.zeros(selection.problem.batch)
    return (blocks * selection.config.tiling.keys).tolist()
