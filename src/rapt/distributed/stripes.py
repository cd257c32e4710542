"""The ring's steps over packed documents.

Zigzag order balances one document only: a shorter one falls to a few ranks. In stripes, rank r of n holds tokens r,
r + n, r + 2n and so on, so each has an nth of every document, and every step is a varlen call of nearly the same work.
Its lengths are worked out on the device.
"""

from torch import Tensor

from rapt.distributed.blocks import Block
from rapt.distributed.exchange import Cut, Route
from rapt.distributed.sharding import chunks_of
from rapt.problem.spec import Lengths, Window

_ALL = slice(None)


def zigzag_to_stripes(tokens: int, rank: int, size: int) -> Route:
    """For [batch, tokens, ...] tensors."""
    chunk = tokens // 2

    def sent_to(peer: int) -> list[slice]:
        own = enumerate(chunks_of(rank, size))
        return [slice(place * chunk + (peer - index * chunk) % size, (place + 1) * chunk, size) for place, index in own]

    def received_from(peer: int) -> list[slice]:
        spans = ((index * chunk, (index + 1) * chunk) for index in chunks_of(peer, size))
        return [slice(*(len(range(rank, edge, size)) for edge in span)) for span in spans]

    return Route(*(Cut(1, tokens, [*map(slices, range(size))]) for slices in (sent_to, received_from)))


def striped_blocks(window: Window, offsets: Tensor, tokens: int, rank: int, size: int) -> list[list[Block]]:
    """Each step's blocks. At step s the keys are those of the rank s places before this one."""

    def in_stripe(holder: int, skipped: int = 0) -> Tensor:
        """Offsets among one rank's tokens, with each document starting `skipped` positions late."""
        starts = (offsets + (skipped + size - 1 - holder)) // size
        return starts.clamp_(max=tokens) if skipped else starts

    def strides(reach: int | None, gap: int = 0) -> int | None:
        """How many more of a stripe's keys a bound reaches, beyond one that is `gap` positions from the row."""
        return None if reach is None else (reach - gap) // size

    own = in_stripe(rank)

    def blocks(step: int) -> list[Block]:
        source = (rank - step) % size
        theirs = in_stripe(source)
        if window.left is None and window.right is None:
            lens = own.diff() * (theirs.diff() > 0)  # a short document may have no key there
            return [Block(_ALL, _ALL, documents=Lengths(own, lens, theirs, None))]
        # Whether a document's first row comes before its first key varies, and a call has one window for all of them.
        # So the keys behind each row and those ahead are two calls, each on the tokens that have such a neighbour.
        found = []
        if (left := strides(window.left, step)) is None or left >= 0:
            rows = in_stripe(rank, step)
            lens = (own[1:] - rows[:-1]).clamp_(min=0)
            found.append(Block(_ALL, _ALL, (left, 0), documents=Lengths(rows, lens, theirs, lens)))
        if (right := strides(window.right, size - step)) is None or right >= 0:
            keys = in_stripe(source, size - step)
            lens = (theirs[1:] - keys[:-1]).clamp_(min=0)
            found.append(Block(_ALL, _ALL, (0, right), documents=Lengths(own, lens, keys, lens)))
        return found

    diagonal = Block(_ALL, _ALL, (strides(window.left), strides(window.right)), True, Lengths(own, None, own, None))
    return [[diagonal], *map(blocks, range(1, size))]
