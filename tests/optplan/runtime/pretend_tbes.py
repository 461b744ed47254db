"""FBGEMM's TBEs for the pretend device. They are built on the CPU, and take only tensors that are on the device."""

from collections import Counter
from contextlib import nullcontext

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice

from optplan.runtime.lookups import dense, fused, managed, quant


def replacements(mark, is_on_gpu):
    """Arguments for `patch.object`."""

    split = fused.SplitTableBatchedEmbeddingBagsCodegen

    def on_device(kind, translate):
        class Pretend(kind):
            def __init__(self, specs, *args, **options):
                self.calls = Counter()
                with torch._C.DisableTorchFunction():
                    specs = translate(specs, options)
                    super().__init__(specs, *args, **options)
                self._mark_all()

            def forward(self, *inputs):
                assert all(is_on_gpu(tensor) for tensor in inputs if tensor is not None), "a TBE's input is on the host"
                with (
                    torch._C.DisableTorchFunction(),
                    torch._C._AutoDispatchBelowAutograd() if is_dense else nullcontext(),
                ):
                    output = super().forward(*inputs)
                    if kind is split and output.requires_grad:
                        output = _SavesCache.apply(output, self.lxu_cache_weights)
                    mark(output)
                self.lxu_cache_locations = mark(torch.full([len(inputs[0])], -1))  # the cache keeps nothing
                return output

            def initialize_weights(self):
                with torch._C.DisableTorchFunction():
                    super().initialize_weights()
                mark(self.weights_host)  # which is no buffer in the inference TBE
                self._mark_all()

            def prefetch(self, ids, offsets, forward_stream=None):
                if forward_stream is not None:
                    self.timesteps_prefetched.append(0)
                    self.lxu_cache_locations_list.append(mark(torch.full([len(ids)], -1)))

            def _prefetch(self, *args, **options):
                pass

            def flush(self):
                self.calls["flush"] += 1

            def reset_cache_states(self):
                self.calls["reset"] += 1

            def _mark_all(self):
                if hasattr(self, "lxu_cache_weights") and kind is split:
                    self.lxu_cache_weights = torch.zeros(1, self.max_D, dtype=self.weights_host.dtype)
                mark([*self.parameters(), *(value for name, value in self.named_buffers() if name != "iter_cpu")])

        is_dense = kind is dense.DenseTableBatchedEmbeddingBagsCodegen
        return Pretend

    kinds = [
        (fused, "SplitTableBatchedEmbeddingBagsCodegen", _split_on_cpu),
        (dense, "DenseTableBatchedEmbeddingBagsCodegen", _dense_on_cpu),
        (quant, "IntNBitTableBatchedEmbeddingBagsCodegen", _quant_on_cpu),
    ]
    return [
        *((module, name, on_device(getattr(module, name), translate)) for module, name, translate in kinds),
        (managed.CachedManagedLookup, "_unlock", lambda self, locations: None),  # these operators exist only for CUDA
        (managed.CachedManagedLookup, "_look_in_cache", lambda self, rows: torch.full_like(rows, -1)),
    ]


class _SavesCache(torch.autograd.Function):
    """On CUDA, FBGEMM saves the cache's rows for backward, so autograd checks that nothing has written to them."""

    @staticmethod
    def forward(ctx, output, cache):
        ctx.save_for_backward(cache)
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.saved_tensors
        return gradient, None


def _split_on_cpu(specs, options):
    assert options["device"].type == "cuda" and all(spec[3] is ComputeDevice.CUDA for spec in specs)
    options.update(device="cpu", cache_sets=0, prefetch_pipeline=False)
    return [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows, width, _, _ in specs]


def _dense_on_cpu(specs, options):
    assert not options["use_cpu"]
    options["use_cpu"] = True
    return specs


def _quant_on_cpu(specs, options):
    assert options["device"].type == "cuda"
    options["device"] = "cpu"
    return [(*spec[:-1], EmbeddingLocation.HOST) for spec in specs]
