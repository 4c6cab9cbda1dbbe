import sys

from jaxoffpac.cli import main

sys.exit(main())
