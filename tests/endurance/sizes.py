"""How much of each trial to run, and from which seed."""

import os

SEED = int(os.environ.get("SHUTFAST_TEST_SEED", "1"))
CRASHES = int(os.environ.get("SHUTFAST_TEST_CRASHES", "5"))
RUNS = int(os.environ.get("SHUTFAST_TEST_RUNS", "1000"))
STEPS = int(os.environ.get("SHUTFAST_TEST_STEPS", "120"))
# For each parser that is reached through the binary.
MUTANTS = int(os.environ.get("SHUTFAST_TEST_MUTANTS", "200"))
# For each route.
EXAMPLES = int(os.environ.get("SHUTFAST_TEST_EXAMPLES", "4"))
