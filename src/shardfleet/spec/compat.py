"""What Python 3.10 lacks: StrEnum, and the -P flag."""

import sys
from enum import Enum

_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)

if sys.version_info >= (3, 11):
    from enum import StrEnum as StrEnum
else:

    class StrEnum(str, Enum):
        __str__ = str.__str__

        @staticmethod
        def _generate_next_value_(name: str, *_: object) -> str:  # type: ignore[override]
            return name.lower()


def module_command(module: str, python: str | None = None) -> list[str]:
    """`python -m module`, which the files in the working folder cannot shadow. `python` may be of any version."""
    if python is None and sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-m", module]
    return [python or sys.executable, "-c", _RUN_MODULE, module]
