"""FBGEMM's embedding tables, whose backward pass also applies Adagrad."""

from collections.abc import Sequence

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

VECTOR, ROW = 16, 20  # A row holds a vector and a wide weight, and FBGEMM wants a multiple of four.


class FusedTables(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sequence[int], table_of_field: Sequence[int]) -> None:
        super().__init__()
        self.bags = SplitTableBatchedEmbeddingBagsCodegen(
            [(size, ROW, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
            feature_table_map=list(table_of_field),
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=0.05,
            eps=0.3,
        )

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map ids [fields, N] to vectors [N, fields, VECTOR] and wide weights [N, fields, 1]."""
        rows = self.bags(ids.reshape(-1), torch.arange(ids.numel() + 1)).unflatten(1, (len(ids), ROW))
        vectors, wide, _ = rows.split([VECTOR, 1, ROW - VECTOR - 1], 2)
        return vectors, wide
