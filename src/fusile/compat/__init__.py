"""Other engines' interfaces, on top of Fusile: `from fusile.compat import migraphx, onnxruntime`."""

import importlib
import sys
import warnings

from fusile.compat.installed import onnxruntime_folders

__all__ = ["replace_onnxruntime"]

_ONNXRUNTIME_MODULES = ("onnxruntime", "onnxruntime.capi", "onnxruntime.capi.onnxruntime_pybind11_state")


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` find `fusile.compat.onnxruntime` from now on, in this process.

    The tools of an installed ONNX Runtime, such as `onnxruntime.quantization`, remain, and run their models on Fusile.
    """
    ours = {name: importlib.import_module(f"{__name__}.{name}") for name in _ONNXRUNTIME_MODULES}
    if sys.modules.get("onnxruntime") not in (None, ours["onnxruntime"]):
        warnings.warn("onnxruntime is imported already, and the modules that imported it keep it.", stacklevel=2)
    package = ours["onnxruntime"]
    package.__path__ = [package.__path__[0], *map(str, onnxruntime_folders())]
    sys.modules.update(ours)
