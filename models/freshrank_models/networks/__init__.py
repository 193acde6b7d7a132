"""Networks map `fields` [N, fields, embedding_dim] and scaled `numbers` [N, D] to logits [N, labels]."""
