"""Fills a server's database with past runs, as a week of work would."""

import time

from support.server import Server

HOUR_MS = 3_600_000
# Of each 50 runs, three fail, one times out and one is cancelled. Each day has a busy time.
FILL = """
WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {count}),
aged AS (SELECT i, i * {span} / {count} AS age, i * 7919 % 50 AS fate FROM n),
days AS (SELECT *, age % 86400000 / 86400000.0 AS part FROM aged),
timed AS (SELECT i, fate, {now} - age - CAST(6e7 * part * (1 - part) * (1 - 2 * part) AS INTEGER) AS started,
          40 + i * 104729 % 300 + iif(i % 13, 0, i * 31 % (900 + age / 1000 % 7001 * 4)) AS took FROM days)
INSERT INTO runs (id, tenant, source, profile, started, ended, outcome, exit_code, bytes, answer,
                  code_kind, code_is_cut, code, code_bytes)
SELECT printf('run_%024x', i), CASE i % 3 WHEN 0 THEN 'analytics' WHEN 1 THEN 'grading' ELSE 'support' END,
       'coder', 'default', started, started + took,
       CASE fate WHEN 3 THEN 'timeout' WHEN 4 THEN 'cancelled' ELSE 'exited' END,
       CASE WHEN fate < 3 THEN 1 WHEN fate = 3 THEN 124 WHEN fate = 4 THEN 137 ELSE 0 END, bytes, answer,
       'python', 0, printf('from solutions import task_%d as solve; print(solve(open("input.txt")))', i), 80
FROM timed, (SELECT bytes, answer FROM runs WHERE id = '{model}') ORDER BY i DESC;
"""


def fill(server: Server, count: int, hours: int) -> None:
    """Adds three tenants' runs from the last `hours`. Each has a copy of one real result."""
    model = server.client("analytics").fresh.sh("echo done")["id"]
    now = int(time.time() * 1000) - 60_000
    server.sql(FILL.format(count=count, span=hours * HOUR_MS, now=now, model=model))
