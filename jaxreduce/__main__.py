import sys

from jaxreduce._src.cli.main import main

sys.exit(main())
