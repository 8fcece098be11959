"""Notices when recomputed steps leave the trajectory that the forward sweep returned."""

import warnings
from collections.abc import Callable

from .._planner import Plan


def warn_of_drift(plan: Plan) -> Callable[[float], None]:
    """Return a function for the host, which warns the first time that it is called."""
    messages = [
        "When diskvjp ran steps of a loop again, they ended about {:.1g} (relative) away from the "
        "state that the forward pass had reached, so the gradient belongs to a different "
        "trajectory. Chaotic steps amplify any rounding, and a pure_callback may not be pure. Use "
        f"strategy='residuals', or a segment_length well below {plan.segment_length}."
    ]

    def warn(drift: float) -> None:
        if messages:
            warnings.warn(messages.pop().format(drift), RuntimeWarning, stacklevel=2)

    return warn
