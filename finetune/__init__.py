"""Fine-tuning, summarizing and scoring. Only the names in `__all__` are public."""

from finetune.evaluation.baseline import BaselineSettings, baseline
from finetune.evaluation.command import EvaluateSettings, evaluate
from finetune.evaluation.factcheck import FactcheckSettings, factcheck
from finetune.evaluation.human.export import HumanExportSettings, human_export
from finetune.evaluation.human.score import HumanScoreSettings, human_score
from finetune.reports.command import ReportSettings, report
from finetune.summarizing.batch.command import summarize
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.summarizer import Summarizer
from finetune.sweeps.command import SweepSettings, sweep
from finetune.training.command import calibrate, finetune
from finetune.training.settings import CalibrateSettings, FinetuneSettings

__all__ = [
    "BaselineSettings",
    "CalibrateSettings",
    "EvaluateSettings",
    "FactcheckSettings",
    "FinetuneSettings",
    "HumanExportSettings",
    "HumanScoreSettings",
    "ReportSettings",
    "SummarizeSettings",
    "Summarizer",
    "SweepSettings",
    "baseline",
    "calibrate",
    "evaluate",
    "factcheck",
    "finetune",
    "human_export",
    "human_score",
    "report",
    "summarize",
    "sweep",
]
