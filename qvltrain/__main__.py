import sys

from qvltrain.cli import main

sys.exit(main())
