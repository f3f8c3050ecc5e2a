import sys

from devsafe.cli import main

sys.exit(main())
