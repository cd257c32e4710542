"""Tuned tables: files that pin a pipeline's tile for a form of call, on one architecture."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rapt.dispatch.impl import Impl
from rapt.dispatch.rules import is_decode
from rapt.problem.hardware import Hardware
from rapt.problem.spec import MAX_HEAD_DIM, Addressing, Problem, Window

FORMAT = "rapt-tuning"
FORMAT_VERSION = 1
VARIABLE = "RAPT_TUNING"
LARGEST_FILE_BYTES = 64 << 20
SHIPPED = Path(__file__).parent / "tuned"

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Form(NamedTuple):
    """All that tiles may depend on. It has no batch size and no length, so no entry can part a server's steps."""

    addressing: str
    decode: bool
    dtype: str
    fp8_cache: bool
    group: int
    dim: int
    v_dim: int
    latent: bool
    page_size: int
    causal: bool
    window: bool
    softcap: bool
    bias: bool
    mask: bool
    alibi: bool
    tree: bool
    dropout: bool

    @classmethod
    def of(cls, problem: Problem) -> "Form":
        return cls(
            addressing=problem.addressing.value,
            decode=is_decode(problem),
            dtype=next(name for name, dtype in DTYPES.items() if dtype == problem.dtype),
            fp8_cache=problem.kv_dtype != problem.dtype,
            group=problem.group,
            dim=problem.dim,
            v_dim=problem.v_dim,
            latent=problem.v_in_k,
            page_size=problem.page_size,
            causal=problem.window.right is not None,
            window=problem.window.left is not None,
            softcap=problem.softcap is not None,
            bias=problem.has_bias,
            mask=problem.has_mask,
            alibi=problem.has_alibi,
            tree=problem.tree_width > 0,
            dropout=problem.dropout_p > 0,
        )

    def example(self) -> Problem:
        return Problem(
            addressing=Addressing(self.addressing),
            dtype=DTYPES[self.dtype],
            kv_dtype=torch.float8_e4m3fn if self.fp8_cache else DTYPES[self.dtype],
            batch=1,
            heads=self.group,
            kv_heads=1,
            dim=self.dim,
            v_dim=self.v_dim,
            q_rows=1,
            kv_rows=max(self.page_size, 1),
            scale=1.0,
            window=Window(0 if self.window else None, 0 if self.causal else None),
            softcap=1.0 if self.softcap else None,
            page_size=self.page_size,
            ragged_q=not self.decode,
            has_bias=self.bias,
            has_mask=self.mask,
            has_alibi=self.alibi,
            tree_width=int(self.tree),
            v_in_k=self.latent,
            dropout_p=0.5 * self.dropout,
        )

    @property
    def is_possible(self) -> bool:
        return (
            self.addressing in [addressing.value for addressing in Addressing]
            and self.dtype in DTYPES
            and self.group >= 1
            and all(1 <= dim <= MAX_HEAD_DIM for dim in (self.dim, self.v_dim))
            and (self.page_size >= 1 if self.addressing == Addressing.PAGED.value else self.page_size == 0)
        )


Key = tuple[str, Form]  # a pipeline's name, and a form


class Table(NamedTuple):
    arch: str
    entries: dict[Key, dict[str, int]]  # each tile's fields
    made_with: Mapping[str, Any]  # for people; nothing reads it

    def to_text(self) -> str:
        entries = [
            {"pipeline": name, "form": form._asdict(), "tile": tile} for (name, form), tile in self.entries.items()
        ]
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, "arch": self.arch, "made_with": self.made_with}
        return json.dumps(stored | {"entries": entries}, indent=1) + "\n"


def user_paths() -> list[Path]:
    return [Path(os.path.expanduser(name)) for name in os.environ.get(VARIABLE, "").split(os.pathsep) if name]


def shipped_paths() -> list[Path]:
    return sorted(SHIPPED.glob("*.json"))


def pinned_tiles(impls: Sequence[Impl], hardware: Hardware) -> dict[Key, Any]:
    """From every table for this architecture. The user's first table has the last word."""
    own = {path: read_table(path) for path in user_paths()}
    if own and hardware.index is not None and all(table.arch != hardware.arch for table in own.values()):
        found = ", ".join(f"{path} is for {table.arch}" for path, table in own.items())
        raise ValueError(f"{VARIABLE} names no table for this GPU, which is {hardware.arch}: {found}")
    tiles: dict[Key, Any] = {}
    for path, table in (*own.items(), *((path, read_table(path)) for path in shipped_paths())):
        if table.arch == hardware.arch:
            tiles = checked_tiles(path, table, impls, hardware) | tiles
    return tiles


def checked_tiles(path: Path, table: Table, impls: Sequence[Impl], hardware: Hardware) -> dict[Key, Any]:
    """An entry can only pick among the tiles that its pipeline offers, all of which fit."""
    tunable = {impl.name: (impl, impl.tiles) for impl in impls if impl.tiles}
    tiles = {}
    for number, ((name, form), fields) in enumerate(table.entries.items(), start=1):
        if name not in tunable:
            raise _unusable(path, f"entry {number} is for {name!r}, which is none of {', '.join(tunable)}")
        (impl, freedom), problem = tunable[name], form.example()
        for rule in impl.broken_rules(problem, hardware):
            raise _unusable(path, f"entry {number} is for {name}, which {rule.explain(problem, hardware)}")
        offered = [tile for tile in freedom.choices(problem, hardware) if tile._asdict() == fields]
        if not offered:
            raise _unusable(path, f"entry {number} has the tile {fields}, which {name} does not offer on this GPU")
        tiles[name, form] = offered[0]
    return tiles


def read_table(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            saved = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"the tuning table {path} cannot be read: {error.strerror}") from error
    if len(saved) > LARGEST_FILE_BYTES:
        raise _unusable(path, f"it is over {LARGEST_FILE_BYTES >> 20} MiB, which no table is")
    try:
        stored = json.loads(saved)  # given bytes, it follows a byte order mark
    except (ValueError, RecursionError) as error:
        raise _unusable(path, f"it is not JSON ({error})") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise _unusable(path, f'it is some other file, as it lacks "format": "{FORMAT}"')
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise _unusable(path, f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    _check_fields(path, "it", stored, {"arch": str, "made_with": dict, "entries": list})
    entries: dict[Key, dict[str, int]] = {}
    for number, entry in enumerate(stored["entries"], start=1):
        _check_fields(path, f"entry {number}", entry, {"pipeline": str, "form": dict, "tile": dict})
        _check_fields(path, f"the form of entry {number}", entry["form"], Form.__annotations__)
        _check_fields(path, f"the tile of entry {number}", entry["tile"], dict.fromkeys(entry["tile"], int))
        if unknown := sorted(entry["form"].keys() - set(Form._fields)):
            raise _unusable(path, f"the form of entry {number} has the unknown field {unknown[0]!r}")
        key = entry["pipeline"], Form(**entry["form"])
        if not key[1].is_possible:
            raise _unusable(path, f"the form of entry {number} describes no call")
        if key in entries:
            raise _unusable(path, f"entry {number} has the pipeline and form of an earlier one")
        entries[key] = entry["tile"]
    return Table(stored["arch"], entries, stored["made_with"])


def _check_fields(path: Path, subject: str, record: object, types: Mapping[str, type]) -> None:
    if not isinstance(record, dict):
        raise _unusable(path, f"{subject} is not an object")
    for name, wanted in types.items():
        if type(record.get(name)) is not wanted:
            raise _unusable(path, f"{subject} needs {name!r} of type {wanted.__name__}")


def _unusable(path: Path, cause: str) -> ValueError:
    return ValueError(f"the tuning table {path} cannot be used: {cause}")
