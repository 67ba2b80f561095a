"""What planning needs of the command in progress."""

from typing import Protocol

from qtool.checkpoints.sources import Sources
from qtool.notes import Notes
from qtool.scheduler import Scheduler


class Context(Protocol):
    notes: Notes
    sources: Sources
    scheduler: Scheduler
