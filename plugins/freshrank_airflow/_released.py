"""The names that the DAG files of earlier releases import, and where each is now. Users have copies of those files."""

import pkgutil
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_STAGE_OPERATORS = ("StageOperator", "CheckOperator", "PlanOperator", "RegisterOperator", "DeployOperator")
_MOVED = {
    "failures": {
        "page_failure": "monitoring.failures:page_failure",
        "warn_chore_failed": "monitoring.failures:warn_task_failed",
        "resolve_chore": "monitoring.failures:resolve_task_failure",
    },
    "housekeeping": {"HousekeepingOperator": "execution.housekeeping:HousekeepingOperator"},
    "operators": {
        "ExtractOperator": "execution.spark_submit:SparkStageOperator",
        **dict.fromkeys(_STAGE_OPERATORS, "execution.operators:StageOperator"),
    },
    "overrides": {"FORM": "execution.overrides:FORM", "OverrideOperator": "execution.overrides:OverrideOperator"},
    "sensor": {"LogsSensor": "execution.sensor:LogsSensor"},
}


class ReleasedNames(MetaPathFinder, Loader):
    """Serves those modules when they are imported."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == __package__ and name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED[module.__name__.partition(".")[2]].items():
            setattr(module, name, pkgutil.resolve_name(f"{__package__}.{place}"))
