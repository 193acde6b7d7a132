"""Logs to records, in one Spark job for all the days that a run needs and lacks."""

from freshrank.window import Delivery
from freshrank_jobs.stages.context import Context


def extract(context: Context) -> str:
    delivery = Delivery.find(context.spec, context.day)
    if not delivery.is_extracted(context.workspace):
        from freshrank_jobs.stages.extract.job import extract_window

        extract_window(context, delivery)
    return delivery.window_name
