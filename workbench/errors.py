"""The one exception that the workbench raises on purpose."""


class WorkbenchError(Exception):
    """A request that the workbench cannot serve. The message names the cause."""
