"""A simulated server: arrivals, forks, chunked prefill, decode and page reuse, all through one captured step."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import calls
import oracle
import torch
from test_gpu_graphs import capture

import rapt

PAGE_SIZE = 16
VOCABULARY = 997
# Each layer's mask, which needs a plan of its own.
MASKS = [{"causal": True}, {"causal": True, "window": (40, 0)}]


class Size(NamedTuple):
    steps: int
    checks: int
    slots: int
    step_tokens: int
    longest_prompt: int
    longest_reply: int
    pages: int  # too few for all slots at their longest, so that requests also wait for memory


LARGE = Size(10_000, 20, 32, 512, 3000, 200, 2000)
SMALL = Size(96, 12, 4, 24, 70, 6, 14)


@dataclass
class Request:
    tokens: list[int]
    prompt: int
    cached: int = 0
    new: int = 0
    pages: list[int] = field(default_factory=list)


class Scheduler:
    """The host's books. Page 0 is never used, and a page is reused only after it was filled with NaN."""

    def __init__(self, size):
        self.size, self.random = size, random.Random(0)
        self.slots = [None] * size.slots
        self.free, self.freed, self.unreserved = list(range(1, size.pages)), [], size.pages - 1
        self.width = -(-(size.longest_prompt + size.longest_reply) // PAGE_SIZE)
        self.table = torch.zeros(size.slots, self.width, dtype=torch.int32)  # keeps earlier requests' entries
        self.pages_handed_out = self.mixed_steps = self.forks = 0
        self.users = Counter()  # of each page

    def _retire_and_admit(self):
        for slot, request in enumerate(self.slots):
            if request is not None and request.cached == len(request.tokens):
                self.users.subtract(request.pages)
                self.freed += [page for page in request.pages if not self.users[page]]
                self.slots[slot] = None
            elif request is None and self.random.random() < 0.2:
                prompt = math.ceil(self.size.longest_prompt * self.random.random() ** 2)
                length = prompt + self.random.randint(1, self.size.longest_reply)
                self._admit(slot, Request(self.random.choices(range(VOCABULARY), k=length), prompt))

    def _admit(self, slot, request):
        """If it draws a running request for a parent, it begins with that one's full pages."""
        if (parent := self.random.choice(self.slots)) is not None:
            request.pages = parent.pages[: min(parent.cached, request.prompt - 1) // PAGE_SIZE]
            request.cached = len(request.pages) * PAGE_SIZE
            request.tokens[: request.cached] = parent.tokens[: request.cached]
        if (pages := -(-len(request.tokens) // PAGE_SIZE) - len(request.pages)) <= self.unreserved:
            self.unreserved -= pages
            self.users.update(request.pages)
            self.table[slot, : len(request.pages)] = torch.tensor(request.pages)
            self.forks += bool(request.pages)
            self.slots[slot] = request

    def next_step(self):
        """The metadata, token numbers and pages to spoil, laid end to end."""
        self._retire_and_admit()
        running = [(slot, request) for slot, request in enumerate(self.slots) if request is not None]
        budget, tokens = self.size.step_tokens - sum(r.cached >= r.prompt for _, r in running), []
        for slot, request in running:
            if request.cached < request.prompt:
                request.new = min(request.prompt - request.cached, budget)
                budget -= request.new
            else:
                request.new = 1
            tokens += request.tokens[request.cached : request.cached + request.new]
            request.cached += request.new
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free.pop())
                self.table[slot, len(request.pages) - 1] = request.pages[-1]
                self.users[request.pages[-1]] += 1
                self.pages_handed_out += 1
        counts = [0 if request is None else request.new for request in self.slots]
        self.mixed_steps += 1 in counts and max(counts) > 1

        spoiled, self.freed = self.freed[: self.width], self.freed[self.width :]
        self.free += spoiled
        self.unreserved += len(spoiled)
        lists = [0 if request is None else request.cached for request in self.slots] + [*accumulate(counts, initial=0)]
        lists += tokens + [0] * (self.size.step_tokens - len(tokens)) + spoiled + [0] * (self.width - len(spoiled))
        return torch.cat([self.table.flatten(), calls.ints(lists, "cpu")])


class Engine:
    """The device's side. A token's q, k and v are looked up by its number, so any request can be computed anew."""

    def __init__(self, backend, size, width):
        sizes = size.slots * width, size.slots, size.slots + 1, size.step_tokens, width
        self.inbox = torch.zeros(sum(sizes), dtype=torch.int32, device=backend.device)
        table, kv_lens, q_offsets, self.tokens, self.spoiled = self.inbox.split(sizes)
        self.metadata = {"page_table": table.view(size.slots, width), "kv_lens": kv_lens, "q_offsets": q_offsets}
        (self.vocabulary,) = calls.random_sequences([(VOCABULARY, VOCABULARY)], backend.device, calls.SERVING)
        q, k, _ = self.vocabulary
        self.caches = [k.new_full((size.pages, PAGE_SIZE, *k.shape[1:]), math.nan) for _ in "kv"]
        arguments = self.metadata | {"pipeline": backend.name}
        self.plans = [rapt.plan_paged(q[: size.step_tokens], *self.caches, **arguments, **mask) for mask in MASKS]
        self.not_finite = torch.zeros((), dtype=torch.int64, device=backend.device)

    def step(self):
        q, k, v = (table.index_select(0, self.tokens) for table in self.vocabulary)
        for cache in self.caches:
            cache.index_fill_(0, self.spoiled.long(), math.nan)
        rapt.append_kv(k, v, *self.caches, **self.metadata)
        results = []
        for plan in self.plans:
            plan.refresh()
            out, lse = plan.run(q, *self.caches, return_lse=True)
            self.not_finite += (~out.isfinite()).sum()
            results += out, lse
        return results

    def assert_right(self, results, slots, chosen):
        starts = list(accumulate((0 if request is None else request.new for request in slots), initial=0))
        for mask, out, lse in zip(MASKS, results[::2], results[1::2], strict=True):
            assert (out[starts[-1] :] == 0).all()
            for slot in chosen:
                request, rows = slots[slot], slice(starts[slot], starts[slot + 1])
                q, k, v = (table[request.tokens[: request.cached]] for table in self.vocabulary)
                oracle.assert_matches(out[rows], lse[rows], q[-request.new :], k, v, fewest_rows=32, **mask)


def test_a_long_run_stays_right_in_flat_memory(native_backend):
    size = LARGE if native_backend.on_gpu else SMALL
    scheduler = Scheduler(size)
    engine = Engine(native_backend, size, scheduler.width)
    step = capture(engine.step) if native_backend.on_gpu else engine.step
    memory, checked = [], 0
    for number in range(1, size.steps + 1):
        engine.inbox.copy_(scheduler.next_step(), non_blocking=True)
        # A replay runs none of Rapt's Python, so some steps are eager.
        results = step() if number % 7 else engine.step()
        if number % (size.steps // size.checks) == 0:
            active = [slot for slot, request in enumerate(scheduler.slots) if request is not None and request.new]
            active.sort(key=lambda slot: scheduler.slots[slot].new)
            chosen = {*active[:2], *active[-1:]}
            engine.assert_right(results, scheduler.slots, chosen)
            checked += len(chosen)
            del results
            memory.append(torch.cuda.memory_allocated() if native_backend.on_gpu else 0)

    assert engine.not_finite == 0, "some step read a page that was not its own"
    assert max(memory) <= memory[0], memory
    assert checked >= size.checks and scheduler.mixed_steps > size.steps // 10
    assert scheduler.pages_handed_out > 2 * size.pages and scheduler.forks > size.steps // 50
