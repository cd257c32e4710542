"""Calls on DTensors, in four processes that talk over loopback."""

import multiprocessing

import pytest
import torch


@pytest.mark.training
def test_every_rank_passes_every_check(tmp_path):
    from dtensor_checks import CHECKS, RANKS, run_rank  # slow, and every lane collects this file

    # The ranks then share one import of these.
    multiprocessing.set_forkserver_preload(["rapt", "torch._dynamo", "torch.distributed.tensor.debug", "pytest"])
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), RANKS, start_method="forkserver")
    assert len([*tmp_path.glob("*.[0-3]")]) == RANKS * len(CHECKS) > 0
