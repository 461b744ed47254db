"""What a table's sharder does that its sharding options do not say."""

from collections.abc import Sequence

import torch
from torchrec.distributed import embedding
from torchrec.distributed.fused_params import FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS
from torchrec.distributed.types import CommOp
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS

from optplan.models.common.enums import ShardingType, Wire
from optplan.torchrec.reading.model_tables import ModelTable

_WIRES: dict[object, Wire] = {torch.float32: Wire.FP32, torch.float16: Wire.FP16, torch.bfloat16: Wire.BF16}


def can_deduplicate(table: ModelTable) -> bool:
    return isinstance(table.sharder, embedding.EmbeddingCollectionSharder)


def deduplicates(table: ModelTable) -> bool:
    """Whether each rank asks for a distinct id only once. TorchRec has that for sequence tables alone."""
    return can_deduplicate(table) and (table.sharder._use_index_dedup or embedding.get_ec_index_dedup())


def keeps_scales_apart(table: ModelTable) -> bool:
    """Whether a quantised table's shards hold their scales and biases beside their weights, and not within them."""
    by_module = getattr(table.module, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, False)
    return bool(table.fused_params.get(FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, by_module))


def wire_of(tables: Sequence[ModelTable]) -> Wire | None:
    """The type of all these tables' outputs and gradients on the wire, or `None` if no `Wire` has their size.

    FP16 one way and BF16 the other is as large as either.
    """
    wires = [_WIRES.get(dtype) for table in tables for dtype in _wire_types(table)]
    if None in wires or len({wire is Wire.FP32 for wire in wires}) > 1:
        return None
    return wires[0]


def _wire_types(table: ModelTable) -> list[object]:
    collectives = [CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL]
    if not table.table.is_sequence:
        collectives = [CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL]
        if any(ShardingType(option.sharding_type).splits_rows for option in table.options):
            collectives.append(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
    output = getattr(table.options[0].output_dtype, "name", "FP32")
    plain = next((dtype for dtype, wire in _WIRES.items() if wire.name == output), None)
    registry, types = table.sharder.qcomm_codecs_registry or {}, []
    for collective in collectives:
        codecs = registry.get(collective.name)
        types += [codecs.forward.quantized_dtype, codecs.backward.quantized_dtype] if codecs else [plain]
    return types
