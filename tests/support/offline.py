"""Compiles the kernels that a call would launch on a GPU that is not there, and looks into them.

    with absent_gpu("sm90") as launches:
        rapt.attention(q, k, v)  # CPU tensors; nothing runs, so the result holds nothing

The library's own launchers choose the configs and pass the arguments, so no test repeats a kernel's signature.
"""

import re
import subprocess
import tempfile

from rapt.problem.hardware import TARGETS
from rapt.tuning import absent


class Launch(absent.Launch):
    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    def cuobjdump(self, flag):
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            return subprocess.check_output([knobs.nvidia.cuobjdump.path, flag, file.name], text=True)

    @property
    def registers(self):
        return int(re.search(r"\bREG:(\d+)", self.cuobjdump("-res-usage"))[1])

    @property
    def spilled_bytes(self):
        """A thread's local memory on an NVIDIA GPU, which is where registers spill to."""
        usage = self.cuobjdump("-res-usage")
        return sum(int(re.search(rf"\b{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))

    @property
    def barriers_are_live(self):
        """For each array of mbarriers, whether the warp partitions hold it. If not, its bytes go to some buffer."""
        code = self.kernel.asm["ttgir"]
        # Without partitions, a barrier lives until its last wait.
        holder = r"ttg\.warp_specialize\((.*?)\)" if "ttg.warp_specialize" in code else r"(?s)scf\.for(.*)"
        held = re.findall(r"%[\w.]+", re.search(holder, code)[1])
        held += [array for view, array in re.findall(r"(%\S+) = ttg\.memdesc_index (%[\w.]+)", code) if view in held]
        return [name in held for name in re.findall(r"(%\S+) = ttg\.local_alloc : \(\) -> \S+<\d+x1xi64", code)]


def absent_gpu(target, wanted=lambda launch: True):
    """Makes CPU tensors look to Rapt as if they were on `target`. Yields a list that gathers each `Launch`."""
    return absent.absent_gpu(TARGETS[target], wanted, Launch)
