"""Revenue by region, from the made-up figures in sales.csv."""

import csv
from collections import defaultdict
from decimal import Decimal

revenue: defaultdict[str, Decimal] = defaultdict(Decimal)
with open("sales.csv", newline="", encoding="utf-8-sig") as sales:
    for sale in csv.DictReader(sales):
        revenue[sale["region"]] += int(sale["units"]) * Decimal(sale["unit_price"])

print("Revenue by region")
for region in sorted(revenue, key=lambda name: -revenue[name]):
    print(f"  {region:<6} {revenue[region]:>10,.2f}")
print(f"  {'Total':<6} {sum(revenue.values()):>10,.2f}")
