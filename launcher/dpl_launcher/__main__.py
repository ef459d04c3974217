import sys

from dpl_launcher.cli import main

sys.exit(main())
