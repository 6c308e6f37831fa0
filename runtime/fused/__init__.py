"""ptrt's own INT8 kernels for x86 processors with VNNI, written in Python and compiled by LLVM."""
