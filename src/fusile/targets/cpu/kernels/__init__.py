"""The kernels, a family to a file. `compiler` loads every file here, which registers its kernels with `@kernel`."""
