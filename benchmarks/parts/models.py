"""Nodes left and time taken on exported models, beside the peers."""

from contextlib import ExitStack
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks import findings as show
from benchmarks.findings import Chart, Findings, Target
from benchmarks.optimizers import OPTIMIZERS, PEERS
from benchmarks.processes import Contender, Timing
from benchmarks.samples import FULL_SIZE, count_nodes, fault_in, outputs, samples
from benchmarks.settings import Settings

PACKAGES = PEERS
REPEATS = 5


@dataclass
class Model:
    nodes: int
    timings: dict[str, Timing]
    faults: dict[str, str]
    """What is wrong with an optimizer's result."""

    def correct_nodes(self, optimizer: str) -> int | None:
        return None if optimizer in self.faults else self.timings[optimizer].nodes

    @property
    def against_best_peer(self) -> float | None:
        best = min(filter(None, map(self.correct_nodes, PEERS)), default=None)
        return show.ratio(self.correct_nodes("burnish"), best)

    @property
    def speed_up(self) -> float | None:
        return show.speed_up(self.timings["burnish"], self.timings["onnxsim"])


Figures = dict[str, Model]


def measure(settings: Settings) -> Figures:
    figures = {}
    with ExitStack() as stack:
        contenders = [stack.enter_context(Contender("burnish", options=settings.passes))]
        contenders += [stack.enter_context(Contender(name, settings.time_limit)) for name in PEERS]
        for sample in samples(settings):
            model = figures[sample.name] = Model(count_nodes(sample.path), {}, {})
            expected = outputs(sample.path, sample)
            for contender in contenders:
                result = settings.scratch / f"{contender.name}.onnx"
                timing = model.timings[contender.name] = contender.time(sample.path, result, REPEATS)
                if timing.seconds:
                    timing.nodes = count_nodes(result)
                    if fault := fault_in(result, sample, expected):
                        model.faults[contender.name] = fault
    return figures


def mean(ratios: list[float | None]) -> float | None:
    return geometric_mean(filter(None, ratios)) if any(ratios) else None


def node_row(name: str, model: Model) -> dict[str, str]:
    cells = {"Model": name, "Nodes": show.count(model.nodes)}
    for optimizer, timing in model.timings.items():
        left = show.count(timing.nodes) or show.taken(timing)
        cells[optimizer] = f"~~{left}~~" if optimizer in model.faults else left
    ratio = model.against_best_peer
    return cells | {"burnish / best peer": show.times(ratio, loss=not show.at_most(ratio, 1))}


def time_row(name: str, model: Model) -> dict[str, str]:
    ours = model.timings["burnish"]
    fastest = min((model.timings[peer] for peer in PEERS), key=lambda peer: peer.seconds or float("inf"))
    return {
        "Model": name,
        **{optimizer: show.taken(model.timings[optimizer]) for optimizer in OPTIMIZERS},
        "Speed against onnxsim": show.speed_up_text(ours, model.timings["onnxsim"]),
        "Against the fastest peer": show.speed_up_text(ours, fastest),
    }


def present(figures: Figures) -> Findings:
    sizes = {name: model.against_best_peer for name, model in figures.items()}
    speeds = {name: model.speed_up for name, model in figures.items()}
    small_size = mean([size for name, size in sizes.items() if name not in FULL_SIZE])
    speed = mean(list(speeds.values()))
    faults = [
        f"- {optimizer}'s result for {name} {fault}."
        for name, model in figures.items()
        for optimizer, fault in model.faults.items()
    ]
    return Findings(
        [
            show.table(
                [node_row(name, model) for name, model in figures.items()]
                + [{"Model": "Geometric mean, small models", "burnish / best peer": show.times(small_size)}]
            ),
            *(["\n".join(faults)] if faults else []),
            show.table(
                [time_row(name, model) for name, model in figures.items()]
                + [{"Model": "Geometric mean", "Speed against onnxsim": show.times(speed)}]
            ),
            *show.failures(
                (f"{optimizer} on {name}", timing)
                for name, model in figures.items()
                for optimizer, timing in model.timings.items()
            ),
        ],
        [
            Target(
                "Every result is correct, with no more nodes than the best peer's",
                all(show.at_most(size, 1) for size in sizes.values()),
            ),
            Target(
                "At most 0.85 of the best peer's nodes on the small models", show.at_most(small_size, 0.85)
            ),
            Target("2 times as fast as onnxsim, in the geometric mean", show.at_least(speed, 2)),
            Target(
                "Slower than onnxsim on no model", all(show.at_least(each, 1) for each in speeds.values())
            ),
        ],
        {
            "nodes": Chart("Nodes left, burnish / best peer (lower is better)", sizes, False),
            "speed": Chart("Speed of burnish against onnxsim (higher is better)", speeds, True),
        },
    )
