import sys

from jaxreduce._src.tools.cli.main import main

sys.exit(main())
