import sys

from ritorno.cli.main import main

sys.exit(main())
