"""The unfused operations: logits for each window slot, and values weighted by slot."""
