"""Pickles name a pass by its module, and programs may import it from there: the paths of 0.1 stay good."""

import importlib
import sys

_FOLDERS = {
    "fuse": ["choose_layouts"],
    "memory": [
        "adjust_allocation",
        "allocation_model",
        "auto_contiguous",
        "eliminate_concat",
        "eliminate_contiguous",
        "inplace",
        "lowering",
        "plan_memory",
        "replace_allocate",
    ],
    "quantize": ["lower_precision", "rewrite_quantization"],
    "simplify": ["fold_constants", "merge_common", "merge_products", "specialize"],
}

for _folder, _names in _FOLDERS.items():
    for _name in _names:
        sys.modules[f"{__package__}.{_name}"] = importlib.import_module(f"{__package__}.{_folder}.{_name}")
