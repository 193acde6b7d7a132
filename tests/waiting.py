import time

import psutil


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
