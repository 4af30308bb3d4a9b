"""A one-shot job on a folder, then a sandbox that keeps its variables and has a gate."""

from pathlib import Path

import shutfast

sales = Path(__file__).resolve().parents[1] / "sales"

job = shutfast.run(
    (sales / "analyse.py").read_text(), files={"sales.csv": (sales / "sales.csv").read_bytes()}
)
print(job.stdout, end="")
print("isolation:", job.enforcement["isolation"])

with shutfast.Sandbox(memory="256M", gate={"deny": ["rm -r"]}) as box:
    box.run("total = 0")
    box.run(
        "for n in range(3): total += n; print('so far', total)", on_stdout=lambda text: print(text, end="")
    )
    box.run("from pathlib import Path; Path('total.txt').write_text(str(total))")
    print("total.txt:", box.read_file("total.txt").decode())
    try:
        box.run("rm -rf .", language="bash")
    except shutfast.DeniedError as error:
        print("denied:", error.message)
