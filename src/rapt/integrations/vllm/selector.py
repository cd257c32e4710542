"""vLLM has one name for plugins, and wants another class for an MLA layer than for the rest, such as its draft's."""

from typing import Any

from vllm.platforms import current_platform

from rapt.integrations.vllm.backend import RaptBackend


class Selector(RaptBackend):
    """The CUDA platform validates a layer against this class, and then asks it for the name of the one to use."""

    _chosen: Any = RaptBackend

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, use_sparse: bool, **layer: Any) -> list[str]:
        cls._chosen = RaptBackend
        if use_mla:
            if current_platform.is_rocm():  # it does not ask
                return ["MLA needs the CUDA platform"]
            from rapt.integrations.vllm.mla import RaptMLABackend
            from rapt.integrations.vllm.sparse_mla import RaptSparseMLABackend

            cls._chosen = RaptSparseMLABackend if use_sparse else RaptMLABackend
        return cls._chosen.validate_configuration(use_mla=use_mla, use_sparse=use_sparse, **layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.full_cls_name() if cls is Selector else super().full_cls_name()
