"""Ranks of decode context parallelism, as threads of one process that stand in for vLLM's group."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class Ranks:
    """One runs at a time, until its next collective, since Triton's interpreter has global state."""

    def __init__(self, size):
        self.turn, self.barrier, self.sent = threading.Lock(), threading.Barrier(size, timeout=60), [None] * size
        self.groups = [_Group(self, rank, size) for rank in range(size)]

    def run(self, function):
        """The results of `function(rank)`."""

        def own(rank):
            with self.turn, torch.no_grad():
                return function(rank)

        with ThreadPoolExecutor(len(self.groups)) as pool:
            return list(pool.map(own, range(len(self.groups))))


class _Group:
    def __init__(self, ranks, rank, size):
        self._ranks, self.rank_in_group, self.world_size = ranks, rank, size

    def _exchange(self, tensor):
        ranks = self._ranks
        ranks.sent[self.rank_in_group] = tensor.clone()
        ranks.turn.release()
        try:
            ranks.barrier.wait()
            received = list(ranks.sent)
            ranks.barrier.wait()
        finally:
            ranks.turn.acquire()
        return received

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def reduce_scatter(self, tensor, dim):
        return sum(self._exchange(tensor)).chunk(self.world_size, dim)[self.rank_in_group].contiguous()
