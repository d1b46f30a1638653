"""What the CPU and the GPU both need."""
