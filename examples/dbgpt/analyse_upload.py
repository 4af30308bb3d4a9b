"""DB-GPT's Python tool on an uploaded CSV, called as its agent would call it. It calls no model."""

import asyncio
import json
import os
import tempfile
from pathlib import Path

import shutfast.dbgpt

with tempfile.TemporaryDirectory() as home:
    os.environ["DBGPT_HOME"] = home
    print("isolation:", shutfast.dbgpt.install()["isolation"])

    from dbgpt_app.openapi.api_v1.tools import make_code_interpreter

    upload = Path(__file__).resolve().parents[1] / "sales/sales.csv"
    marker = Path(home, "marker")
    code_interpreter = make_code_interpreter({"conv_id": "example", "file_path": str(upload)})
    code = f"open({str(marker)!r}, 'w'); print(pd.read_csv(FILE_PATH).groupby('region').units.sum())"
    print(json.loads(asyncio.run(code_interpreter(code)))["chunks"][-1]["content"])
    print("marker on the host:", marker.exists())
