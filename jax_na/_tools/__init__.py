"""Functions that inspect, compare and export programs."""
