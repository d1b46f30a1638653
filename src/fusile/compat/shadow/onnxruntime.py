"""An import gives whatever has the module's name in `sys.modules` once the module has run."""

import sys

from fusile.compat import replace_onnxruntime

del sys.modules[__name__]
replace_onnxruntime()
