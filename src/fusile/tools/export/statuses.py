"""What a library's statuses mean. It formats no message, so each way to fail has a number and a text of its own."""

from fusile.runtime.schedule import Check, Launch, Step


class Statuses:
    def __init__(self) -> None:
        self._numbers = {"Success.": 0}

    def __call__(self, message: str) -> int:
        return self._numbers.setdefault(message, len(self._numbers))

    @property
    def messages(self) -> list[str]:
        return list(self._numbers)


def failure_of(step: Step) -> str | None:
    """None if only memory can fail it."""
    if isinstance(step, Launch):
        return f"{step.instruction.describe()}: an index is out of range."
    if not isinstance(step, Check):
        return None
    if step.inspection:
        return f"{step.inspection.instruction.describe()}: a value is not one that the library was compiled for."
    return step.guard.explain()
