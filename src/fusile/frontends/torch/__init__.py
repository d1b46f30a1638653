"""Reading PyTorch's graphs of ATen operators. Importing any module here imports PyTorch."""
