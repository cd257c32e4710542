"""Score and mask functions of the kinds that people write, and seeded random ones."""

import random

import torch


def documents(lengths, device):
    return torch.repeat_interleave(torch.arange(len(lengths)), torch.tensor(lengths)).to(device)


def prefix_documents(tokens, device):
    """Three documents, each with a prefix that all of it sees: hidden, partial and whole blocks."""
    cuts = [tokens // 7, tokens * 5 // 7]
    document = documents([*cuts, tokens - sum(cuts)], device)
    prefix_ends = torch.tensor([5, cuts[0] + cuts[1] // 2, 0], device=device)
    return lambda b, h, i, j: (document[i] == document[j]) & ((j <= i) | (j < prefix_ends[document[j]]))


def by_request_and_head(b, h, i, j):
    """Some rows see nothing."""
    return ((j // 64 + h + b) % 3 != 0) & ((i - j) % 5 != 1) & (i % 50 != 7)


def relative_bias(table):
    """`table` is [heads, an odd number of distances]."""
    reach = table.shape[1] // 2
    return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-reach, reach) + reach]


def gated(score, b, h, i, j):
    """Its slope has either sign."""
    return torch.tanh(score / 4) * 4 * torch.where((i + j + h + b) % 3 == 0, -0.5, 1.0)


class Drawn:
    """Functions that follow from a seed alone, so that they compute the same on tensors and on stand-ins."""

    def __init__(self, seed, device, dtype=torch.float32):
        generator = torch.Generator().manual_seed(seed)
        self.seed = seed
        self.labels = torch.randint(-3, 4, (3, 11), generator=generator).to(device)
        self.weights = torch.randn(5, 7, generator=generator).to(device, dtype)

    def _integer(self, draw, indices, depth):
        if depth == 0:
            return draw.choice([*indices, *indices[2:], indices[2] - indices[3]])
        a, b = (self._integer(draw, indices, draw.randrange(depth)) for _ in range(2))
        n = draw.choice([-7, -4, 3, 8, 37, 64])
        return draw.choice(
            [
                lambda: a + n * b,
                lambda: a // n,
                lambda: a % n,
                lambda: (a - b).abs(),
                lambda: torch.minimum(a, b),
                lambda: a ^ b,
                lambda: self.labels[b % 3, a % 22 - 11],
                lambda: torch.where(a > b, a, n),
            ]
        )()

    def _real(self, draw, score, indices, depth):
        if depth == 0:
            return draw.choice([score, score, self.weights[indices[1] % 5, self._integer(draw, indices, 1) % 7]])
        a, b = (self._real(draw, score, indices, draw.randrange(depth)) for _ in range(2))
        return draw.choice(
            [
                lambda: a + b * 0.5,
                lambda: a * torch.sigmoid(b),
                lambda: torch.tanh(a / 3) * 3 - b.cos(),
                lambda: a / (1 + b.square()).sqrt(),
                lambda: torch.where(self._integer(draw, indices, 2) % 3 == 0, a, -b),
                lambda: a + (self._integer(draw, indices, 2).abs() + 1).log() * 0.25,
            ]
        )()

    def mask_mod(self, *indices):
        draw = random.Random(self.seed)
        a, b, c = (self._integer(draw, indices, depth) for depth in (2, 2, 1))
        return (a <= b) | ~(c % 4 != 0)

    def score_mod(self, score, *indices):
        return self._real(random.Random(self.seed), score, indices, 3) + score * 0.5
