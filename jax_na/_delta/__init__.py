"""The gated delta rule, and the convolution and the norm that come before it."""
