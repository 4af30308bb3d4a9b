# Each needs its framework, so test_suites.py runs it in that environment.
collect_ignore = ["suites"]
