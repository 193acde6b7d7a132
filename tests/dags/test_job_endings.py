"""How a Job's state is read. tests/kubernetes has a real cluster produce the commoner states."""

from datetime import UTC, datetime, timedelta

import pytest

NOW = datetime(2026, 3, 1, tzinfo=UTC)


def job(condition=None, reason="BackoffLimitExceeded"):
    conditions = [{"type": condition, "status": "True", "reason": reason}] * bool(condition)
    return {"metadata": {"labels": {"freshrank/stage": "train"}}, "status": {"conditions": conditions}}


def pod(index, state, minutes=1, deleted=False, **status):
    metadata = {"name": f"train-{index}", "annotations": {"batch.kubernetes.io/job-completion-index": str(index)}}
    sidecar = {"name": "proxy", "state": {"terminated": {"exitCode": 9}}}
    started = {"startTime": (NOW - timedelta(minutes=minutes)).isoformat()}
    return {
        "metadata": metadata | ({"deletionTimestamp": "now"} if deleted else {}),
        "spec": {"containers": [{"name": "stage", "resources": {"limits": {"memory": "2Gi"}}}]},
        "status": {"containerStatuses": [sidecar, {"name": "stage", "state": state}], **started, **status},
    }


def exited(code, **more):
    return {"terminated": {"exitCode": code, **more}}


RUNNING, NO_IMAGE = {"running": {}}, {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
PREEMPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]


@pytest.mark.parametrize(
    ("its_job", "pods", "code", "cause"),
    [
        (job(), [], None, None),
        (job(), [pod(0, RUNNING), pod(1, exited(0))], None, None),
        (job(), [pod(0, exited(0)), pod(1, NO_IMAGE, 9)], 0, ""),
        (job("Complete"), [], 0, ""),
        (job(), [pod(0, exited(3, message="noise\nThe gate refused it.\n"))], 3, "The gate refused it."),
        (
            job(),
            [pod(0, exited(1)), pod(1, exited(137, reason="OOMKilled"))],
            1,
            "train-1 ran out of memory at its limit of 2Gi",
        ),
        (job("FailureTarget"), [pod(0, exited(143), deleted=True)], 1, "one of its pods was deleted"),
        (job(), [pod(0, exited(143), conditions=PREEMPTED)], 1, "ended the pod train-0: PreemptionByScheduler"),
        (job(), [pod(0, {}, phase="Failed", reason="Evicted", message="The disk is full.")], 1, "The disk is full."),
        (job(), [pod(0, NO_IMAGE, 1)], None, None),
        (job(), [pod(0, NO_IMAGE, 3)], 1, "cannot start: no such image"),
        (job("Failed", "DeadlineExceeded"), [], 1, "timeout. Kubernetes last said: Insufficient nvidia.com/gpu"),
    ],
)
def test_the_ending_of_a_job(its_job, pods, code, cause):
    from freshrank_airflow.job_trigger import ending_of

    ending = ending_of(its_job, pods, NOW, "Insufficient nvidia.com/gpu")
    assert (ending and ending.exit_code) == code
    assert cause is None or cause in ending.cause
