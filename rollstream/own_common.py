"""Our `common` package, also in a program that has a `common.py` of its own."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_INIT = Path(__file__).resolve().parents[1] / "common" / "__init__.py"
_ALIAS = "_rollstream_common"


def import_common(module: str) -> ModuleType:
    found = importlib.util.find_spec("common")
    if found and found.origin and Path(found.origin).resolve() == _INIT:
        return importlib.import_module(f"common.{module}")
    if _ALIAS not in sys.modules:
        spec = importlib.util.spec_from_file_location(_ALIAS, _INIT)
        assert spec and spec.loader
        sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_ALIAS])
    return importlib.import_module(f"{_ALIAS}.{module}")
