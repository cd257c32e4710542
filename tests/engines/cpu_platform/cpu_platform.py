"""A vLLM platform plugin: the CPU, which selects and validates an attention back end as the CUDA platform does."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def choose():
    return f"{__name__}.Platform"


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**asked):
            raise ValueError(f"Selected backend {selected_backend} is not valid: {reasons}")
        return ".".join(selected_backend.get_class().full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def import_kernels(cls):
        pass
