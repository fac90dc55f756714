"""`python -m nesterov_optax`."""

import sys

from nesterov_optax.demo.cli import main

sys.exit(main())
