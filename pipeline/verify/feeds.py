"""Inputs for one model, for whatever needs to run it: calibration, fidelity and latency."""

from pathlib import Path

from burnish.pipeline.errors import ConversionError
from burnish.pipeline.io.read.stored import StoredModel
from burnish.pipeline.options import Options
from burnish.pipeline.verify.inputs.ports import read_ports
from burnish.pipeline.verify.inputs.supplied import read_supplied
from burnish.pipeline.verify.original import skeleton_of
from burnish.pipeline.verify.runtime import RuntimeFailureError, Session, Values
from burnish.pipeline.verify.search import Search


class NoInputsError(ConversionError):
    """onnxruntime does not load the model, or runs it on none of the generated inputs."""


class Feeds:
    """Reads and generates inputs that fit a model's interface and the sizes that `options` pin."""

    def __init__(self, model: Path, options: Options) -> None:
        self._model = model
        self._options = options
        self.ports = read_ports(skeleton_of(StoredModel.open(model)))

    def read(self, path: Path) -> Values:
        """A user's .npz, in the model's types. Raises a BadInputError that names the file and the input."""
        return read_supplied(path, self.ports, self._options)

    def generate(self, count: int, seed: int = 0) -> list[Values]:
        """Different feeds of realistic sizes, the same for the same seed. Loads the model to try the first."""
        try:
            with Session(self._model, seeded=False) as session:
                search = Search(session, self.ports, self._options, seeded=True)
                feeds = search.realistic(count, seed)
        except RuntimeFailureError as error:
            raise NoInputsError(f"onnxruntime cannot run the model: {error}") from None
        if not feeds and count:
            raise NoInputsError(f"no inputs were found on which the model runs: {search.obstacle}")
        return feeds
