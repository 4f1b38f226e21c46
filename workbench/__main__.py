"""`python -m workbench` is the `autograd-workbench` command, in the form that `torchrun -m` can start."""

import sys

from workbench.command.main import main

sys.exit(main())
