"""One training process of several. Its launcher gives it the meeting's folder, a rank and the settings."""

import logging
import os
import sys
import threading
from pathlib import Path

from freshrank.errors import FreshrankError, gist
from freshrank.settings import Settings
from freshrank.startup import exit_with_parent, start_lean
from freshrank_jobs.stages.train.meeting import Meeting

log = logging.getLogger("freshrank")


def main(meeting: Meeting, rank: int, settings: Settings) -> int:
    import tensorflow as tf

    from freshrank_jobs.stages.train.learning import learn_plan
    from freshrank_models.devices import take_share
    from freshrank_models.team import Team

    call = meeting.call
    try:
        take_share(rank % call.workers, call.workers)
        host = settings.train_address if call.hosts > 1 else None
        team = Team.join(meeting.introduce(rank, host or "127.0.0.1"), rank)
        learn_plan(meeting.run(settings), settings, team, call.workers)
    except FreshrankError as error:
        meeting.complain(rank, error)
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        log.warning("Worker %s lost touch with the others: %s", rank, gist(error))
    except Exception as error:
        log.exception("Worker %s failed", rank)
        meeting.complain(rank, FreshrankError(f"Training worker {rank} failed: {gist(error)}"))
    else:
        threading.Event().wait()  # For the launcher. TensorFlow would take an exit for a failure, and stop the others.
    return 1


if __name__ == "__main__":
    start_lean()
    exit_with_parent()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO if sys.argv[2] == "0" else logging.WARNING)
    # At once, because on its way out TensorFlow waits for the others.
    os._exit(main(Meeting(Path(sys.argv[1])), int(sys.argv[2]), Settings.model_validate_json(sys.argv[3])))
