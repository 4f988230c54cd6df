import sys

from shardkeep._command import main

sys.exit(main())
