"""A pandas map-reduce: each task summarises one day's sales, and the script adds the summaries up."""

import numpy as np
import pandas as pd

import runtime

SHOPS = ["east", "north", "south", "west"]


def make_sales(rows: int) -> pd.DataFrame:
    chance = np.random.default_rng(0)
    seconds = pd.to_timedelta(chance.integers(14 * 24 * 3600, size=rows), unit="s")
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2024-03-01", tz="Europe/Paris") + seconds,
            "shop": pd.Categorical(chance.choice(SHOPS, rows), SHOPS),
            "cents": chance.integers(100, 10_000, rows),
        }
    )


def summarise(sales: pd.DataFrame) -> pd.DataFrame:
    """Sums and counts can be added up afterwards, which means cannot."""
    return sales.groupby("shop", observed=False)["cents"].agg(["sum", "count"])


def main() -> None:
    sales = make_sales(200_000)
    days = (day for _, day in sales.groupby(sales["time"].dt.day))
    with runtime.sync.open_cluster(cpus=2) as cluster, cluster.map(summarise, days) as summaries:
        totals = pd.concat(summaries).groupby("shop", observed=False).sum()

    print(totals.assign(mean=(totals["sum"] / totals["count"]).round(1)))
    print("The same as in one process:", totals.equals(summarise(sales)))


if __name__ == "__main__":
    main()
