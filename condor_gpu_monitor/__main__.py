import sys

from condor_gpu_monitor.cli.main import main

sys.exit(main())
