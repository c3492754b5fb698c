"""Where a job's time goes, and what verification adds."""

from dataclasses import dataclass

from benchmarks import findings as show
from benchmarks.findings import Findings
from benchmarks.processes import Contender
from benchmarks.samples import samples, write_biggraph
from benchmarks.settings import Settings
from burnish.pipeline.file_names import REPORT_SUFFIX
from burnish.pipeline.report import Report

PACKAGES = ("onnxruntime",)
REPEATS = 3
ORDER = ("load", "optimize", "write")


@dataclass
class Job:
    seconds: dict[str, float]
    """By stage, as the job's report has them."""
    verification: str
    nodes_per_level: float


Figures = dict[str, Job]


def measure(settings: Settings) -> Figures:
    sources = {sample.name: sample.path for sample in samples(settings)}
    generated, result = settings.scratch / "biggraph.onnx", settings.scratch / "result.onnx"
    nodes, _ = write_biggraph(generated, settings.size(10_000, quick=500))
    sources[f"biggraph, {nodes:,} nodes"] = generated
    figures = {}
    with Contender("burnish", options={"verify": True, **settings.passes}) as contender:
        for name, source in sources.items():
            if failure := contender.time(source, result, REPEATS).failure:
                raise RuntimeError(f"{name}: {failure}")
            report = Report.model_validate_json(result.with_name(result.name + REPORT_SUFFIX).read_bytes())
            width = report.result.nodes / report.sort.levels
            figures[name] = Job(report.seconds, report.verification.status, width)
    return figures


def row(name: str, job: Job) -> dict[str, str]:
    stages = {stage: job.seconds[stage] for stage in (*ORDER, *job.seconds) if stage != "verify"}
    total = sum(stages.values())
    return {
        "Model": name,
        "Nodes per level": f"{job.nodes_per_level:.1f}",
        **{stage.capitalize(): f"{seconds / total:.0%}" for stage, seconds in stages.items()},
        "Verification adds": show.duration(job.seconds["verify"]),
        "With / without it": show.times(1 + job.seconds["verify"] / total),
        "Outcome": job.verification,
    }


def present(figures: Figures) -> Findings:
    return Findings([show.table([row(name, job) for name, job in figures.items()])])
