"""AstrBot's default booter on the server at SHUTFAST_URL, with SHUTFAST_TOKEN. It calls no model."""

import asyncio
import os
from pathlib import Path

from astrbot.core.computer.booters.shipyard_neo import ShipyardNeoBooter

SALES = Path(__file__).resolve().parents[1] / "sales/sales.csv"
CODE = """
import collections, csv
collections.Counter(row["region"] for row in csv.DictReader(open("sales.csv")))
"""


async def main() -> None:
    booter = ShipyardNeoBooter(os.environ["SHUTFAST_URL"] + "/shipyard-neo", os.environ["SHUTFAST_TOKEN"])
    await booter.boot("example")
    try:
        await booter.upload_file(str(SALES), "sales.csv")
        print((await booter.shell.exec("id; wc -l sales.csv"))["stdout"], end="")
        print((await booter.python.exec(CODE))["output"])
    finally:
        await booter.shutdown(delete_sandbox=True)


asyncio.run(main())
