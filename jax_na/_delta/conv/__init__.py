"""The short causal convolution that comes before the rule: one filter for each channel."""
