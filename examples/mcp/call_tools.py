"""Starts `shutfast mcp` and calls its tools, as an MCP host does for its model. It calls no model."""

import asyncio
from pathlib import Path

from mcp import Client, StdioServerParameters

SALES = Path(__file__).resolve().parents[1] / "sales/sales.csv"
CODE = """
import collections, csv
collections.Counter(row["region"] for row in csv.DictReader(open("sales.csv")))
"""


async def main() -> None:
    async with Client(StdioServerParameters(command="shutfast", args=["mcp"])) as client:
        await client.call_tool("write_file", {"path": "sales.csv", "content": SALES.read_text()})
        result = (await client.call_tool("run_code", {"code": CODE})).structured_content
        print(result["value"])
        print("isolation:", result["enforcement"]["isolation"])


asyncio.run(main())
