from types import SimpleNamespace

SPEC = """
name: shop
logs: {path: "logs/{day}.csv", timezone: America/New_York}
labels: {click: clicked}
features: {categorical: [user]}
schedule: {cron: "30 1 * * *", window: 2h}
"""


def context(logical_date=None, run_after=None, run_type="manual", events=(), **params):
    run = SimpleNamespace(
        dag_id="retrain_shop",
        run_id="the run",
        run_type=run_type,
        logical_date=logical_date,
        run_after=run_after,
        start_date=run_after,
        consumed_asset_events=[SimpleNamespace(extra=extra) for extra in events],
    )
    return {"params": params, "dag_run": run, "ti": SimpleNamespace(get_dr_count=lambda *_, **__: 0)}


def deliver(pipeline, day):
    folder = pipeline.file.parent / f"logs/{day}.csv"
    folder.mkdir(parents=True)
    for name in ("part", "_SUCCESS"):
        (folder / name).write_text("x")
