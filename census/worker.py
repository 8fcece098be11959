"""Measures one case in a process of its own, as simulators change JAX's settings.

The result goes to a file, as they also print.
"""

import json
import sys
import traceback
from pathlib import Path

import diskvjp

from . import measure
from .catalog import CASES

if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    case, result = CASES[task.pop("name")], Path(task.pop("result"))
    function = getattr(measure, task.pop("function"))
    with diskvjp.open_store(result.parent / "records") as store:
        try:
            row = function(case, store, **task)
        except Exception as error:
            traceback.print_exc()
            row = {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
    result.write_text(json.dumps(row))
