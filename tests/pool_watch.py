"""Measures the paged cache's pools, apart from any estimate of them."""

import weakref

import torch

from harness.cache.paged import allocator


class PoolWatch:
    """The bytes of all pools' tensors, growing as on a GPU. Past `limit`, memory runs out."""

    def __init__(self, patch, limit=float("inf")):
        self.peak = 0
        pools = weakref.WeakSet()
        resize = allocator.PagePool._resize

        def watched(pool, layer, size):
            pools.add(pool)
            now = sum(tensor.nbytes for one in pools for tensors in one.states.values() for tensor in tensors)
            now += sum((size - len(tensors[layer])) * tensors[layer][0].nbytes for tensors in pool.states.values())
            if now > limit:
                raise torch.OutOfMemoryError("CUDA")
            self.peak = max(self.peak, now)
            resize(pool, layer, size)

        patch.setattr(allocator.PagePool, "_resize", watched)
        patch.setattr(allocator, "_CPU_GROWTH", allocator._DEVICE_GROWTH)
        patch.setattr(allocator, "_LEAST_GROWTH", 1)
