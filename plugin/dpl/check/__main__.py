import sys

from dpl.check.report import main

sys.exit(main())
