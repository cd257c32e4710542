"""The main page's tables, in which a row stands for several cases."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from rapt.bench.cases import FP8_INPUTS, Measure
from rapt.bench.results import Entry
from rapt.bench.workload import family
from tools.performance_page.markdown import Row, blocks, case_name, codes, factor, paragraph, table
from tools.performance_page.runs import TIE, Runs, Shown, grouped, lost, ours, ratios
from tools.performance_page.tables import EIGHT_BIT, MEASURES, faults, gain_over_16_bits, marked, sources

# For each table, its rows and their cases.
WORK = {
    "training": {
        "GPT-2 small, a whole step": "host/step-gpt2",
        "ViT-B, a whole step": "host/step-vit",
        "HunyuanVideo, one block": "diffusers/hunyuan-video*",
        "Qwen-Image, one block": "diffusers/qwen-image*",
        "Attention alone, both passes": "host/training-*",
        "Decode on a growing cache": "host/decode-growing*",
    },
    "masks": {
        "Block masks and mask functions": "masks/blocks128 masks/documents masks/documents-function",
        "Blocks of 64": "masks/blocks64",
        "Block masks, backward": "masks-backward/*",
        "ALiBi": "masks/alibi-*",
        "Mask and bias tensors": "masks/padding masks/*-tensor masks/bias-*",
        "Tensors, both passes": "masks-training/*",
    },
    "kernels": {
        "Dense forward": "dense/*",
        "Dense backward": "backward/*",
        "Deterministic backward": "deterministic-both/*",
        "Packed forward": "varlen/* sweep/long-tail*",
        "Packed backward": "sweep-backward/long-tail*",
        "Small calls": "underfilled/*",
        "Window, soft cap": "features/window-* features/softcap",
        "Paged prefill": "paged/prefill-*",
        "Paged decode": "paged/*decode* paged/fp8-*",
        "Mixed steps": "paged/*mixed",
        "Latent decode": "latent/*",
    },
    "deepseek": {
        "Sparse attention": "dsv4-sparse/*",
        "Indexer": "dsv4-scores/* dsv4-top-k/*",
        "A layer decoding one request": "dsv4-layer/*-1x*",
        "A layer's training step": "dsv4-training/*",
    },
}


def work(runs: Runs, name: str) -> str:
    """Cases that met no FlashAttention or FlashMLA are left out of a row whose mean they would raise."""
    timed = runs.results(lambda result: result.measure in (Measure.DEVICE, Measure.EAGER))
    rows = []
    for title, patterns in WORK[name].items():
        matched = [r for r in timed if any(fnmatchcase(r.case.name, p) for p in patterns.split()) and ratios([r])]
        if matched:
            met = [result for result in matched if not result.lacks_flash]
            results = min(matched, met or matched, key=lambda some: statistics.geometric_mean(ratios(some)))
            rows.append({"Work": title, **_against_peers(results), "Run": sources(results)})
    return table(rows)


def _against_peers(results: Sequence[Shown]) -> Row:
    peers = Counter(family(result.best_peer.name) for result in results if result.best_peer)
    return {"Ratio": _spread(ratios(results), results), "Best peer": codes(peer for peer, _ in peers.most_common())}


def _spread(values: Sequence[float], results: Sequence[Shown] = ()) -> str:
    if not values:
        return ""
    mean, low, high = marked(statistics.geometric_mean(values), results), factor(min(values)), factor(max(values))
    return mean if low == high else f"{mean} ({low}\N{EN DASH}{high})"


def eight_bit(runs: Runs) -> str:
    rows = []
    for mode, results in grouped(runs.select([EIGHT_BIT], Measure.DEVICE), lambda r: r.case.shape.eight_bit).items():
        gains = [gain for pair in ours(results) if (gain := gain_over_16_bits(*pair))]
        rows.append(
            {
                "Mode": "FP8 inputs" if mode == FP8_INPUTS else f'`quantize="{mode}"`',
                "Gain over bf16": _spread(gains),
                "Error": _largest_error(entry for _, entry in ours(results)),
                **_against_peers(results),
                "Peer's error": _largest_error(result.best_peer for result in results),
                "Run": sources(results),
            }
        )
    lead = "`quantize` is timed with its rounding; the peers get FP8 inputs. Each error is the largest over the cases."
    return blocks(paragraph(lead), table(rows)) if rows else ""


def _largest_error(entries: Iterable[Entry | None]) -> str:
    errors = [entry.error for entry in entries if entry and entry.error is not None]
    return f"{max(errors):.1%}" if errors else ""


def worst_losses(runs: Runs) -> str:
    results = runs.results()
    behind, rows = lost(results), []
    for (_, measure), group in grouped(behind, lambda each: (each[1].case.suite, each[1].measure)).items():
        ratio, result, entry = group[0]
        name = case_name(result, entry, with_suite=True)
        rows.append(
            {
                "Worst case": name if measure is Measure.DEVICE else f"{name}, {MEASURES[measure]}",
                "Ratio": marked(ratio, [result]),
                "Best peer": f"`{family(result.best_peer.name)}`",
                "Losses": str(len(group)),
                "Run": result.source,
            }
        )
    text = f"Of the benchmark's {len(ratios(results))} comparisons, Rapt is over {TIE:.0%} behind in {len(behind)}."
    if count := len(faults(results)):
        text += f" It has no correct result for {count} more."
    text += " The appendix [lists each](performance/appendix.md#every-loss); here is each suite's worst."
    return blocks(paragraph(text), table(rows))
