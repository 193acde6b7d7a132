import time

import psutil

# Half a year from now. When a DAG is switched on, Airflow makes a run for a time that has only recently passed.
DISTANT_CRON = f"0 0 1 {(time.gmtime().tm_mon + 5) % 12 + 1} *"


def until(found, seconds=300, pause=1):
    give_up = time.monotonic() + seconds
    while not (result := found()):
        assert time.monotonic() < give_up, "It never happened."
        time.sleep(pause)
    return result


def command_of(process):
    """Empty once it has died."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []
