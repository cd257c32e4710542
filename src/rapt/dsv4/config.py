"""The sizes of a DeepSeek-V4 model's attention."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from rapt.problem.dsv4.formats import FP4_GROUP, FP8_GROUP
from rapt.problem.dsv4.records import Rounding
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import check_choice, integer, positive_number, wrong_type
from rapt.problem.spec import MAX_HEAD_DIM

KINDS = {"sliding_attention": "sliding", "compressed_sparse_attention": "csa", "heavily_compressed_attention": "hca"}
NUMERICS = ("transformers", "deepseek")
# These have the same name and meaning in transformers.
SHARED_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "head_dim",
    "qk_rope_head_dim",
    "q_lora_rank",
    "o_groups",
    "o_lora_rank",
    "sliding_window",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "rms_norm_eps",
    "max_position_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are DeepSeek-V4-Flash's. A field that transformers' config also has means the same as there."""

    layer_kinds: Sequence[str] = ("sliding", "sliding", *("csa", "hca") * 20, "csa")
    hidden_size: int = 4096
    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    csa_ratio: int = 4
    hca_ratio: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 1 << 20
    rope_theta: float = 10000.0  # of the sliding layers
    compress_rope_theta: float = 160000.0  # of the others, which alone use YaRN
    yarn_factor: float = 16.0  # 1 turns it off
    yarn_original_length: int = 65536
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    numerics: str = "transformers"  # "deepseek" rounds as their inference code does, with fp32 compressors

    def __post_init__(self) -> None:
        if isinstance(self.layer_kinds, str) or not isinstance(self.layer_kinds, Sequence):
            raise wrong_type("layer_kinds", self.layer_kinds, "a sequence with one kind for each layer")
        if not self.layer_kinds:
            raise ValueError("layer_kinds is empty; it must have one kind for each layer")
        for index, kind in enumerate(self.layer_kinds):
            check_choice(f"layer_kinds[{index}]", kind, KINDS.values())
        object.__setattr__(self, "layer_kinds", tuple(self.layer_kinds))
        for field in fields(self):
            if field.type is int:
                object.__setattr__(self, field.name, integer(field.name, getattr(self, field.name), least=1))
            elif field.type is float:
                object.__setattr__(self, field.name, positive_number(field.name, getattr(self, field.name)))
        for name in ("qk_rope_head_dim", "head_dim", *(("index_head_dim",) if "csa" in self.layer_kinds else ())):
            if (dim := getattr(self, name)) % 2 or not self.qk_rope_head_dim <= dim <= MAX_HEAD_DIM:
                raise ValueError(f"{name} is {dim}; it must be even, and from qk_rope_head_dim to {MAX_HEAD_DIM}")
        if self.num_attention_heads * self.head_dim % self.o_groups:
            raise ValueError(f"o_groups is {self.o_groups}; it must divide num_attention_heads * head_dim")
        for name in ("rope_theta", "compress_rope_theta"):
            if getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be above 1")
        check_choice("numerics", self.numerics, NUMERICS)
        if self.numerics == "deepseek":
            _check_groups(self)

    @classmethod
    def from_transformers(cls, config: Any) -> "Config":
        """The same sizes as a `transformers.DeepseekV4Config`."""
        if getattr(config, "model_type", None) != "deepseek_v4":
            raise wrong_type("config", config, "a transformers.DeepseekV4Config")
        main, compress = (config.rope_parameters[name] for name in ("main", "compress"))
        _check_rope("main", main, config, ("default",))
        _check_rope("compress", compress, config, ("default", "yarn"))
        yarn: dict[str, Any] = {"yarn_factor": 1.0}
        if compress.get("rope_type") == "yarn":
            original = compress["original_max_position_embeddings"]
            yarn = {
                "yarn_factor": compress["factor"] or config.max_position_embeddings / original,
                "yarn_original_length": original,
                "yarn_beta_fast": compress.get("beta_fast") or cls.yarn_beta_fast,
                "yarn_beta_slow": compress.get("beta_slow") or cls.yarn_beta_slow,
            }
        return cls(
            layer_kinds=[KINDS[name] for name in config.layer_types],
            csa_ratio=config.compress_rates.get("compressed_sparse_attention", cls.csa_ratio),
            hca_ratio=config.compress_rates.get("heavily_compressed_attention", cls.hca_ratio),
            rope_theta=main["rope_theta"],
            compress_rope_theta=compress["rope_theta"],
            **{name: getattr(config, name) for name in SHARED_FIELDS},
            **yarn,
        )


def _check_groups(config: Config) -> None:
    needs = "with numerics='deepseek' it must be"
    if (dim := config.head_dim - config.qk_rope_head_dim) == 0 or dim % FP8_GROUP:
        raise ValueError(f"head_dim - qk_rope_head_dim is {dim}; {needs} a positive multiple of {FP8_GROUP}")
    if "csa" in config.layer_kinds and ((dim := config.index_head_dim) < FP4_GROUP or dim.bit_count() > 1):
        raise ValueError(f"index_head_dim is {dim}; {needs} a power of two, at least {FP4_GROUP}")


def roundings(config: Config) -> tuple[Rounding, Rounding]:
    """Of attention's rows, and of the indexer's queries and keys."""
    return ("fp8", "fp4") if config.numerics == "deepseek" else (None, None)


def _check_rope(name: str, rope: dict[str, Any], config: Any, types: tuple[str, ...]) -> None:
    def refuse(key: str, needed: str) -> UnsupportedError:
        return UnsupportedError(f"config.rope_parameters[{name!r}][{key!r}] is {rope.get(key)!r}; it must be {needed}")

    if rope.get("rope_type", "default") not in types:
        raise refuse("rope_type", " or ".join(map(repr, types)))
    if int(config.head_dim * rope.get("partial_rotary_factor", 1.0)) != config.qk_rope_head_dim:
        raise refuse("partial_rotary_factor", "qk_rope_head_dim / head_dim")
    if rope.get("rope_type") == "yarn" and rope.get("attention_factor") != 1:
        raise refuse("attention_factor", "1.0, as in the released models")
    if rope.get("truncate", True) is not True:
        raise refuse("truncate", "True, as in the released models")


def check_config(config: object) -> Config:
    if not isinstance(config, Config):
        raise wrong_type("config", config, "a rapt.dsv4.Config; Config.from_transformers makes one")
    return config


def check_layer_index(name: str, value: object, config: Config) -> int:
    index = integer(name, value, least=0)
    if index >= len(config.layer_kinds):
        raise ValueError(f"{name} is {index}; it must be below the config's {len(config.layer_kinds)} layers")
    return index
