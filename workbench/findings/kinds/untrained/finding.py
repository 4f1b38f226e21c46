"""What is known of parameters that get gradients and are never updated."""

from dataclasses import dataclass
from enum import Enum, auto

from workbench.analysis.events import Event, backward_event
from workbench.findings.context import Context
from workbench.findings.finding import Finding, cited
from workbench.findings.shared.learning.lines import Statement
from workbench.trace.records import OptimizerUse


class Reason(Enum):
    CLEARED = auto()  # every step finds the gradients gone
    NOT_CALLED = auto()  # `optimizer.step` without its parentheses
    NO_STEP = auto()
    CONTAINER = auto()  # in a plain list or dict of a module
    PLAIN_TENSOR = auto()  # a module's attribute that is no Parameter
    CAST = auto()  # the module holds only a result of the Parameter
    EMPTY_GROUP = auto()
    TOO_EARLY = auto()  # the optimizer was built before the parameters were there, or before they were thawed
    OTHER_MODEL = auto()
    NOT_HELD = auto()  # no optimizer has it, and nothing shows why
    REBUILT = auto()  # a layer that every forward pass builds anew
    RESTARTED = auto()  # a model that every epoch builds anew


@dataclass(kw_only=True)
class Untrained(Finding):
    """`affected` are the parameters, and `backward` is the first that gave them a gradient."""

    backward: Event
    reason: Reason
    optimizer: OptimizerUse
    statement: Statement | None
    """The statement to change, found by reading the source."""
    cleared: Event | None = None
    """The write that has overwritten the gradients, if that was seen."""
    began_late: bool = False
    """Whether other weights had been trained before these got their first gradient."""

    @property
    def step(self) -> Event | None:
        time = self.optimizer.last_step if self.began_late else self.optimizer.first_step
        return Event(self.optimizer.site, time) if time else None


def untrained(
    context: Context, reason: Reason, weights: set[int], optimizer: OptimizerUse, statement: Statement | None
) -> Untrained:
    times = [context.run.notes.weights[weight].first_gradient for weight in weights]
    time = min(filter(None, times), default=int(context.run.training.backwards["time"][0]))
    finding = Untrained(
        time=time,
        names=context.run.weight_names(sorted(weights)),
        affected=sorted(weights),
        backward=backward_event(context.trace, time),
        reason=reason,
        optimizer=optimizer,
        statement=statement,
        began_late=optimizer.found_gradients and optimizer.first_step < time,
    )
    finding.origin = statement.cited() if statement else cited(context.trace, finding.step or finding.backward)
    return finding
