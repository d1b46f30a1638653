"""A folder for PYTHONPATH, from which every Python process takes Fusile's `onnxruntime` when it first imports that."""
