"""The stages of a run. To add one, declare it here and write its function in `freshrank_jobs.stages`."""

from freshrank.stages.graph import Artifact, Stage, StageGraph

LOGS = Artifact("logs", "path")
DATASET = Artifact("dataset", "dataset")
CHECKED_DATASET = Artifact("checked_dataset", "dataset")
MONITORED_DATASET = Artifact("monitored_dataset", "dataset")
PLAN = Artifact("plan", "run")
MODEL = Artifact("model", "run")
EVALUATION = Artifact("evaluation", "run")
VERDICT = Artifact("verdict", "run")
VERSION = Artifact("version", "run")
RELEASE = Artifact("release", "run")

GRAPH = StageGraph(
    Stage(
        "wait",
        "finding the logs",
        inputs=(),
        output=LOGS,
        needs=("logs",),
        triage=(("the logs are late", "once they land, clear the task"),),
    ),
    Stage(
        "extract",
        "extracting records with Spark",
        inputs=(LOGS,),
        output=DATASET,
        needs=("spark",),
        grows_with="log_bytes",
        triage=(
            ("a column or format changed", "correct the logs or the spec, then clear the task"),
            ("an earlier day's file is broken", "repair it or `freshrank exclude` that day, then clear the task"),
        ),
    ),
    Stage(
        "check",
        "checking the data",
        inputs=(DATASET,),
        output=CHECKED_DATASET,
        reports_on=("refusal",),
        triage=(
            (
                "**the day differs from recent ones**",
                "deliver it again, or `freshrank readmit` it; clear from `extract`",
            ),
        ),
    ),
    Stage(
        "monitor",
        "scoring the day with the live model",
        inputs=(CHECKED_DATASET,),
        output=MONITORED_DATASET,
        needs=("registry", "servers"),
        triage=(("MLflow is down, or a server is when a canary is decided on", "mend it, then clear the task"),),
    ),
    Stage(
        "plan",
        "planning",
        inputs=(CHECKED_DATASET, MONITORED_DATASET),
        output=PLAN,
        triage=(("damaged records, too few rows, or MLflow is down", "follow the message, then clear from `extract`"),),
    ),
    Stage(
        "train",
        "training",
        inputs=(PLAN,),
        output=MODEL,
        needs=("gpu",),
        grows_with="train_rows",
        triage=(
            ("out of memory", "lower `FRESHRANK_TABLE_MEMORY`, then clear the task"),
            ("out of time", "lower `train.history`, then clear from `extract`"),
            ("the live model's checkpoint is damaged", "clear from `plan`, which then starts from nothing"),
            (
                "it never starts: the `gpu` pool is missing, full or too small",
                "`airflow pools set gpu N GPUs`, one a worker",
            ),
        ),
    ),
    Stage(
        "evaluate",
        "scoring the holdout",
        inputs=(MODEL,),
        output=EVALUATION,
        needs=("workers",),
        grows_with="holdout_rows",
    ),
    Stage("gate", "judging", inputs=(EVALUATION,), output=VERDICT, is_short=True),
    Stage(
        "register",
        "registering in MLflow",
        inputs=(MODEL, EVALUATION, VERDICT),
        output=VERSION,
        needs=("registry",),
        is_short=True,
        reports_on=("success",),
    ),
    Stage(
        "deploy",
        "acting on the verdict",
        inputs=(VERSION, VERDICT),
        output=RELEASE,
        needs=("registry", "servers"),
        is_short=True,
        reports_on=("success", "refusal", "failure"),
        triage=(
            ("the live model changed meanwhile", "clear from `plan`"),
            ("**the gate refused the model**", "read `report.html` in its MLflow run"),
            ("a server is down, slow or cannot load it", "mend the server, then clear the task"),
        ),
    ),
)
STAGES = tuple(stage.name for stage in GRAPH)
