"""The native module, the GPU that is present, FFI calls, and the choice of a route."""
