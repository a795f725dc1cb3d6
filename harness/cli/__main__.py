import sys

from fsdp_conformance.harness.cli import main

sys.exit(main())
