"""`python -m countihc`."""

import sys

from countihc.cli.main import main

sys.exit(main())
