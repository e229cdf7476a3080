"""Written by `jackstay repo`. The model's code is that of the installed jackstay."""

import os
import sys
from importlib import import_module

# Some builds of Triton start Python isolated, so that it ignores this variable.
search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
sys.path[:0] = [folder for folder in search_path if folder and folder not in sys.path]

TritonPythonModel = import_module("jackstay.server.relay").TritonPythonModel
