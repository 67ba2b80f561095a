"""What `--calibration` and a budget add to `quantize`."""

from typing import TYPE_CHECKING, Any

from qtool.checkpoints.reading.source import PathName
from qtool.errors import QtoolError
from qtool.planning.budget.limit import Limit
from qtool.planning.outputs import Outputs
from qtool.results.records import Record, Result, finite
from qtool.schemes.settings import Rules

if TYPE_CHECKING:
    from qtool.commands.run import Run
    from qtool.planning.budget.planner import Choice, Rehearse, Wanted


class Tuning:
    """Gives the outputs their statistics. The modules that do the work are imported if needed."""

    def __init__(self, outputs: Outputs, path: PathName | None) -> None:
        self.outputs = outputs
        self.calibration = None
        self.choice: Choice | None = None
        if path is not None:
            from qtool.calibration.loading import Calibration

            output = outputs.each[0]
            if output.prefix:
                message = "--calibration is for one language model, and this is a pipeline"
                raise QtoolError("usage", message, outputs.source.label)
            self.calibration = Calibration(
                outputs.run.sources, outputs.run.notes, path, output.source, output.tensors
            )
            output.moments = self.calibration.moments

    def fit(self, limit: Limit, wanted: "Wanted", pins: Rules, rehearse: "Rehearse") -> "Wanted":
        """The settings with the types that the budget chooses."""
        from qtool.planning.budget.planner import choose

        self.choice = choose(limit, self.outputs, wanted, pins, rehearse)
        self.outputs.run.sources.remember(self.choice.rules)
        return self.choice.wanted

    def result(self, run: "Run", summary: dict[str, Any], entries: list[Record]) -> Result:
        if self.calibration:
            self.calibration.warn_of_missing(self.outputs.each[0].plan.tallies)
        if not self.choice:
            return run.result(summary, entries)
        predicted = self.choice.predicted
        for entry in entries:
            entry["predicted_kl"] = finite(predicted.get(entry.name))
        kl = finite(sum(predicted.values())) if predicted else None
        return run.result(
            summary | {"predicted_kl": kl}, entries, predicted_kl=kl, rules=self.choice.rules
        )
