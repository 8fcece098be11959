"""`python -m diskvjp` is the `diskvjp` command."""

import sys

from ._cli import main

sys.exit(main())
