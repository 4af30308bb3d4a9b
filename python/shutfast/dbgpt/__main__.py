"""`python -m shutfast.dbgpt [--waive privileges] ARGS` is `dbgpt ARGS`, after `install()`."""

import sys

from shutfast import ShutfastError
from shutfast.dbgpt import install

if __name__ == "__main__":
    waived = []
    while len(sys.argv) > 2 and sys.argv[1] == "--waive":
        waived.append(sys.argv[2])
        del sys.argv[1:3]
    try:
        enforcement = install(waive=waived or None)
    except ShutfastError as error:
        # The refusal names the keyword of `install()`, which is a flag here.
        refusal = str(error).replace('waive=["privileges"]', "--waive privileges")
        print(f"shutfast: {refusal}", file=sys.stderr)
        sys.exit(125)
    print("shutfast: {backend} back end, isolation {isolation}".format(**enforcement), file=sys.stderr)

    from dbgpt.cli.cli_scripts import main

    sys.exit(main())
