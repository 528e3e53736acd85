"""`python -m meridian_jax` is the `meridian` command."""

import sys

from meridian_jax.cli.main import main

sys.exit(main())
