"""`python -m shutfast.dbgpt ARGS` is `dbgpt ARGS`, after `install()`."""

import sys

from shutfast import ShutfastError
from shutfast.dbgpt import install

if __name__ == "__main__":
    try:
        enforcement = install()
    except ShutfastError as error:
        print(f"shutfast: {error}", file=sys.stderr)
        sys.exit(125)
    print("shutfast: {backend} back end, isolation {isolation}".format(**enforcement), file=sys.stderr)

    from dbgpt.cli.cli_scripts import main

    sys.exit(main())
