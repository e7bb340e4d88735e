"""Fused operations. `name.py` holds the entry point and its PyTorch reference, `name_triton.py` the kernel."""
