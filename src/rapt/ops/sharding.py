"""How one call is split over a device mesh, and this rank's shard of each of its tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rapt.problem.arithmetic import ceil_div

Named = tuple[Tensor, str]  # with the names of its last axes; see `ops.axes`


class Sharding:
    """Splits one named axis, or none, over each dimension of the mesh.

    Args:
        operands: The DTensors whose placements it follows where it can, queries first.
        others: The call's other tensors.
        splits: The axes that may be split, the best first.
    """

    def __init__(self, operands: Sequence[tuple[DTensor, str]], others: Sequence[Named], splits: str) -> None:
        self._operands, self._tensors = operands, [*operands, *others]
        self.mesh = operands[0][0].device_mesh
        self._sizes = _sizes(*operands[0])
        self._axes: list[str | None] = []
        for mesh_dim in range(self.mesh.ndim):
            self._axes.append(self._choose(mesh_dim, splits))

    def _choose(self, mesh_dim: int, splits: str) -> str | None:
        """Operands that are placed in a way that cannot stay are exchanged, so that no work is done twice."""
        if all([tensor.placements[mesh_dim].is_replicate() for tensor, _ in self._operands]):
            return None
        found = [_sharded_axis(tensor, names, mesh_dim) for tensor, names in self._operands]
        for axis in (*found, *splits):
            axis = "h" if axis == "g" else axis
            if axis is not None and axis in splits and self._can_split(axis, self.mesh.size(mesh_dim)):
                return axis
        return None

    def _can_split(self, axis: str, ranks: int) -> bool:
        """False for shapes that disagree, which might agree once split. The whole call then says what is wrong."""
        size, ranks = self._sizes.get(axis), ranks * self._ranks(axis)
        sizes = [_sizes(*named) for named in self._tensors]
        if not size or any([own.get(axis, size) != size or own.get(axis.upper(), 1) not in (1, size) for own in sizes]):
            return False
        if axis != "h":
            return True
        kv_heads, *rest = [own["g"] for own in sizes if "g" in own] or [size]
        if not kv_heads or size % kv_heads or any([other != kv_heads for other in rest]):
            return False
        return size % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    def _ranks(self, axis: str) -> int:
        return math.prod([self.mesh.size(dim) for dim, own in enumerate(self._axes) if own == axis])

    def span(self, axis: str) -> tuple[int, int]:
        """The start and length of this rank's part, as DTensor cuts it."""
        start, length = 0, self._sizes.get(axis, 0)
        for mesh_dim, own in enumerate(self._axes):
            if own == axis:
                chunk = ceil_div(length, self.mesh.size(mesh_dim))
                skipped = min(chunk * self.mesh.get_local_rank(mesh_dim), length)
                start, length = start + skipped, min(chunk, length - skipped)
        return start, length

    def local(self, tensor: Tensor, names: str) -> Tensor:
        """This rank's shard. A plain tensor counts as replicated."""
        cuts = self._cuts(tensor, names)
        if not isinstance(tensor, DTensor) and tensor.requires_grad:
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if isinstance(tensor, DTensor):
            # Ranks that share a KV head hold all of them, since no placement says that.
            dims = {axis: cut[0] for axis, cut in cuts.items() if tensor.shape[cut[0]] >= self._least_size(axis)}
            placements = tuple([Shard(dims[axis]) if axis in dims else Replicate() for axis in self._axes])
            # A tensor that several parts of the call read gets the sum of their gradients.
            pairs = zip(self._axes, placements, strict=True)
            gradient = tuple([own if axis is None or axis in dims else Partial() for axis, own in pairs])
            tensor = _placed(tensor, placements).to_local(grad_placements=gradient)
            cuts = {axis: cut for axis, cut in cuts.items() if axis not in dims}
        for cut in cuts.values():
            tensor = tensor.narrow(*cut)
        return tensor

    def _least_size(self, axis: str) -> int:
        return self._ranks(axis) if axis == "h" else 0

    def _cuts(self, tensor: Tensor, names: str) -> dict[str, tuple[int, int, int]]:
        """The arguments of `narrow` for each split axis that the tensor has."""
        cuts = {}
        for name, dim in _dims(tensor, names).items():
            axis = "h" if name == "g" else name.lower()
            if axis in self._axes and (name == "g" or tensor.shape[dim] == self._sizes[axis]):
                (start, length), group = self.span(axis), self._sizes[axis] // tensor.shape[dim]
                cuts[axis] = dim, start // group, ceil_div(length, group)
        return cuts

    def seed(self, seed: Tensor) -> Tensor:
        """Dropout's seed: the same on ranks that compute the same part, however they were seeded, and else not."""
        if None in self._axes:
            placements = [Partial("max") if axis is None else Replicate() for axis in self._axes]
            seed = DTensor.from_local(seed, self.mesh, placements).full_tensor()
        part = 0
        for mesh_dim, axis in enumerate(self._axes):
            if axis is not None:
                part = part * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(mesh_dim)
        return seed ^ part

    def result(self, local: Tensor, names: str) -> DTensor:
        """A contiguous result as a DTensor, sharded as the queries are."""
        sizes = zip(names, local.shape, strict=True)
        shape = torch.Size([self._sizes[name] if name in self._axes else size for name, size in sizes])
        stride = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        computed = [Replicate() if axis is None else Shard(names.index(axis)) for axis in self._axes]
        queries = [_sharded_axis(*self._operands[0], mesh_dim) for mesh_dim in range(self.mesh.ndim)]
        pairs = zip(queries, computed, strict=True)
        wanted = tuple([Shard(names.index(axis)) if axis and axis in names else own for axis, own in pairs])
        return _placed(DTensor.from_local(local, self.mesh, computed, shape=shape, stride=stride), wanted)


def _dims(tensor: Tensor, names: str) -> dict[str, int]:
    return {name: dim for dim, name in enumerate(names, tensor.ndim - len(names)) if dim >= 0}


def _sizes(tensor: Tensor, names: str) -> dict[str, int]:
    return {name: tensor.shape[dim] for name, dim in _dims(tensor, names).items()}


def _sharded_axis(tensor: DTensor, names: str, mesh_dim: int) -> str | None:
    placement = tensor.placements[mesh_dim]
    found = [name for name, dim in _dims(tensor, names).items() if placement == Shard(dim)]
    return found[0] if found else None


def _placed(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)
