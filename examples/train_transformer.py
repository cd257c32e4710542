"""Trains a small character-level transformer twice from one seed, with Rapt and with PyTorch's SDPA.

    python examples/train_transformer.py
    python examples/train_transformer.py --device cpu --steps 40 --layers 1 --heads 1 --length 64 --batch 4

The text is Python's own reference manual, so nothing is downloaded. On a GPU both runs use bf16 autocast. The exit
status is 1 if the two loss curves part, or if the model did not learn.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import rapt

HEAD_DIM = 64
CURVE_POINTS = 10
LARGEST_GAP = 0.02  # between the two mean losses of a stretch of steps, relative
LEAST_PROGRESS = 0.1  # the share of its first loss that the model must shed

# From [batch, tokens, 3, heads, dim] to [batch, tokens, heads, dim].
Attend = Callable[[Tensor], Tensor]


def rapt_attention(qkv: Tensor) -> Tensor:
    return rapt.packed_attention(qkv, layout="bs3hd", causal=True)


def sdpa_attention(qkv: Tensor) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIM))
        x = x + self.from_heads(self.attend(qkv).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, alphabet: int, length: int, layers: int, heads: int, attend: Attend) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.characters = nn.Embedding(alphabet, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, attend) for _ in range(layers)))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet))

    def forward(self, characters: Tensor) -> Tensor:
        return self.to_logits(self.blocks(self.characters(characters) + self.positions))


def load_text(device: torch.device) -> Tensor:
    """Each byte of the text as its rank among the bytes that occur."""
    encoded = bytearray("\n".join(topics.values()).encode())
    return torch.frombuffer(encoded, dtype=torch.uint8).unique(return_inverse=True)[1].to(device)


def train(attend: Attend, text: Tensor, settings: argparse.Namespace) -> Tensor:
    """The loss of each step."""
    torch.manual_seed(settings.seed)
    device = text.device
    model = Transformer(int(text.max()) + 1, settings.length, settings.layers, settings.heads, attend).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.learning_rate)
    excerpts = text.unfold(0, settings.length + 1, 1)
    losses = []
    for starts in torch.randint(len(excerpts), (settings.steps, settings.batch)).to(device):
        batch = excerpts[starts]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def report(ours: Tensor, theirs: Tensor) -> bool:
    """Prints both curves. True if they stay together and fall."""
    print(f"{'steps':>9}  {'Rapt':>7}  {'SDPA':>7}  {'gap':>6}")
    together = True
    for steps in torch.arange(len(ours)).tensor_split(min(CURVE_POINTS, len(ours))):
        our_loss, their_loss = float(ours[steps].mean()), float(theirs[steps].mean())
        gap = abs(our_loss / their_loss - 1)
        together &= gap <= LARGEST_GAP
        print(f"{f'{steps[0] + 1}-{steps[-1] + 1}':>9}  {our_loss:7.4f}  {their_loss:7.4f}  {gap:6.2%}")
    learned = our_loss <= (1 - LEAST_PROGRESS) * float(ours[0])
    print(f"The curves {'stay within' if together else 'part by more than'} {LARGEST_GAP:.0%}.")
    if not learned:
        print(f"The loss fell by less than {LEAST_PROGRESS:.0%}, so the comparison shows little.")
    return together and learned


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in {"steps": 200, "layers": 2, "heads": 4, "length": 256, "batch": 32}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args(arguments)

    text = load_text(settings.device)
    if settings.length >= len(text):
        parser.error(f"--length must be below the text's {len(text)} characters")
    return 0 if report(train(rapt_attention, text, settings), train(sdpa_attention, text, settings)) else 1


if __name__ == "__main__":
    sys.exit(main())
