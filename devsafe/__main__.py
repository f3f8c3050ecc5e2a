import sys

from devsafe._tools.cli import main

sys.exit(main())
