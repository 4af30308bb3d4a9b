"""A CSV job through DB-GPT's sandbox routes, on the server at SHUTFAST_URL, with SHUTFAST_TOKEN."""

import json
import os
import uuid
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

SALES = Path(__file__).resolve().parents[1] / "sales/sales.csv"
TASK = uuid.uuid4().hex
MARKER = Path("/tmp", f"marker-{TASK}")
CODE = f"""
import collections, csv
units = collections.Counter()
for row in csv.DictReader({SALES.read_text().splitlines()}):
    units[row["region"]] += int(row["units"])
print(dict(units))
open("{MARKER}", "w")
"""


def post(route: str, **fields: str) -> Any:
    url = os.environ["SHUTFAST_URL"]
    token = os.environ["SHUTFAST_TOKEN"]
    request = Request(
        f"{url}/dbgpt/api/{route}", json.dumps(fields).encode(), {"Authorization": f"Bearer {token}"}
    )
    with urlopen(request) as response:
        reply = json.load(response)
    if reply["status"] != "success":
        raise SystemExit(reply["error"])
    return reply


print(
    "isolation:",
    post("connect", user_id="ann", task_id=TASK, image_type="python")["enforcement"]["isolation"],
)
print(post("execute", session_id=f"ann_{TASK}", code_type="python", code_content=CODE)["output"], end="")
post("disconnect", user_id="ann", task_id=TASK)
print("marker on the host:", MARKER.exists())
