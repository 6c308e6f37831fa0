"""The back ends for a CPU: ONNX Runtime, and fused INT8 kernels that LLVM compiles on first use."""
