"""One SM: partitions that run one at a time, the barriers between them, and shared memory."""

import math
import random
import threading
from collections import defaultdict

import numpy


class Partition:
    def __init__(self, name, warps):
        self.name, self.warps = name, warps
        self.can_go_on, self.waits_for = lambda: True, "its start"
        self.copies, self.products, self.stores, self.carry = [], [], [], False
        self.gate, self.done, self.result, self.error = threading.Semaphore(0), False, None, None


class Mbarrier:
    def __init__(self, count):
        self.count, self.pending, self.bytes, self.phase = count, count, 0, 0

    def update(self, arrivals=0, bytes=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + bytes
        assert self.pending >= 0, "an mbarrier got more arrivals than it counts"
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1


class Machine:
    """The state of one program."""

    def __init__(self, warps, seed):
        self.current = Partition("the kernel", warps)
        self.mbarriers, self.in_flight = {}, []
        self._arrived, self._rounds = defaultdict(int), defaultdict(int)
        self._paused, self._random = threading.Semaphore(0), random.Random(seed)

    def run(self, tasks):
        """Each task is (name, warps, function). Fixed, random priorities let one run as far ahead as it can."""
        outer, partitions = self.current, [Partition(name, warps) for name, warps, _ in tasks]
        for partition, (_, _, function) in zip(partitions, tasks, strict=True):
            threading.Thread(target=self._body, args=(partition, function), daemon=True).start()
        by_priority = self._random.sample(partitions, len(partitions))
        while live := [partition for partition in by_priority if not partition.done]:
            self.current = next((partition for partition in live if partition.can_go_on()), None)
            if self.current is None:
                assert self.in_flight, "deadlock: " + "; ".join(f"{p.name} waits for {p.waits_for}" for p in live)
                self.in_flight.pop(self._random.randrange(len(self.in_flight)))()
                continue
            self.current.gate.release()
            self._paused.acquire()
            if self.current.error is not None:
                raise self.current.error
        assert not self.in_flight, "the program ended with a copy still on its way"
        self.current = outer
        return partitions[0].result

    def _body(self, partition, function):
        partition.gate.acquire()
        try:
            with numpy.errstate(all="ignore"):
                partition.result = function()
        except BaseException as error:
            partition.error = error
        partition.done = True
        self._paused.release()

    def wait(self, condition=lambda: True, what="its turn"):
        partition = self.current
        partition.can_go_on, partition.waits_for = condition, what
        self._paused.release()
        partition.gate.acquire()

    def wait_for_latency(self):
        """Lets all other partitions go on until they are stuck."""
        over = []
        self.in_flight.append(lambda: over.append(True))
        self.wait(lambda: bool(over))

    def named_barrier(self, number, threads, blocking):
        round_ = self._rounds[number]
        self._arrived[number] += 32 * self.current.warps
        assert self._arrived[number] <= threads, f"named barrier {number} got more than its {threads} threads"
        if self._arrived[number] == threads:
            self._arrived[number], self._rounds[number] = 0, round_ + 1
        self.wait(lambda: not blocking or self._rounds[number] > round_, f"named barrier {number}")


class Memory:
    """A view of shared memory: `places` holds the index of each of its elements in `cells`."""

    def __init__(self, cells, places):
        self.cells, self.places = cells, places

    @classmethod
    def allocate(cls, dtype, shape, swizzle):
        cells = numpy.full(math.prod(shape) * numpy.dtype(dtype).itemsize, 0xFF, numpy.uint8).view(dtype)
        return cls(cells, numpy.arange(cells.size)).reinterpreted(shape, swizzle)

    def reinterpreted(self, shape, swizzle):
        """Tiles lie in panels of `swizzle` bytes, one after the other. The swizzle within a panel is left out."""
        assert math.prod(shape) == self.places.size
        places = self.places.min() + numpy.arange(self.places.size)
        if panel := swizzle // self.cells.itemsize:
            *outer, rows, columns = shape
            places = places.reshape(*outer, columns // panel, rows, panel).swapaxes(-3, -2)
        return type(self)(self.cells, places.reshape(shape))

    @property
    def address(self):
        return id(self.cells), int(self.places.min())

    def read(self):
        return self.cells[self.places]

    def write(self, values):
        self.cells[self.places] = values

    def reading(self):
        """Starts a read, and returns its end. Whatever changed in between reads as NaN."""
        before = self.read()
        return lambda: numpy.where(self.read() == before, before, numpy.nan)
