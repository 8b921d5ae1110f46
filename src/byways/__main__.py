import sys

from byways.cli import main

sys.exit(main())
